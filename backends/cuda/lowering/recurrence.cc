// The usual recurrent cells. Whatever spans all steps is one product, and each step is then one
// kernel that multiplies the state by the weights and applies the cell. Other cells are written
// out.
#include "ops/primitives/recurrence.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/tiles.h"
#include "backends/cuda/lowering/lowerings.h"
#include "ops/primitives/product.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;
using primitives::Cell;
using primitives::Recurrence;
using primitives::RecurrenceBp;
using primitives::RecurrenceShape;

// Its first operand is the input's product with the bias added, and it has neither of the others.
struct FedRecurrence : Recurrence {};

// What both directions of time share.
class Turns {
 public:
  Turns(const RecurrenceShape& shape, const Ints& places, Emission& emission)
      : shape_(shape), places_(places), emission_(emission), dtype_(emission.input(0).dtype) {}

  std::optional<Place> Operand(int which) const {
    return places_[which] < 0 ? std::nullopt : emission_.Input(places_[which]);
  }
  std::optional<Place> Result(int which) const {
    if (emission_.output(which).size() == 0) return std::nullopt;
    return emission_.Output(which);
  }

  // The rows of a turn in an array of steps, which has `blocks` values for each unit.
  std::optional<Place> At(std::optional<Place> array, int64_t turn, int blocks = 1) const {
    if (!array) return std::nullopt;
    return array->After(StepOf(turn) * shape_.batch * shape_.hidden * blocks, dtype_);
  }
  // Those in an array of states, before that turn.
  std::optional<Place> Before(std::optional<Place> states, int64_t turn) const {
    return At(states, shape_.reverse ? turn - 1 : turn);
  }
  std::string Active(PieceWriter& writer, int operand, int64_t turn) const {
    const std::optional<Place> active = Operand(operand);
    return writer.Reads(active ? active->After(StepOf(turn) * shape_.batch, kBool) : active, kBool);
  }

  // Copies a state, or zeros.
  void Start(std::optional<Place> from, std::optional<Place> to) const {
    if (!to) return;
    const Term source =
        from ? Term{Term::kLoad, dtype_, {}, *from, {1}} : Term{Term::kNumber, dtype_};
    AddRegion({{shape_.batch * shape_.hidden}, {source, {Term::kStore, dtype_, {0}, *to, {1}}}},
              emission_.list());
  }

  // One kernel. `left` is a matrix with a row for each of the batch, whose steps may be fewer than
  // the tiles'. `declare` gives `right` and `cell`, of which the method `call` ends each `width`
  // sums.
  void Add(const Tiles& tiles, const MatrixText& left,
           absl::FunctionRef<std::string(PieceWriter&)> declare, int width,
           absl::string_view call) const {
    PieceWriter writer = emission_.NewPiece();
    std::string body = tiles.Start(writer, left.steps);
    writer.Needs(KernelFile::kRecurrence);
    body += Substitute("const auto left = $0;\n", left.Write(writer));
    body += declare(writer) + tiles.Multiply(width, Substitute("cell.$0(row, column, sums)", call));
    emission_.Add(std::move(writer), body, tiles.blocks(), tiles.serial_ns(),
                  1 / static_cast<double>(shape_.steps));
  }
  Tiles TilesFor(int64_t columns, int64_t depth) const {
    return Tiles({dtype_, 1, shape_.batch, columns, depth, /*read_cycles=*/1, /*may_split=*/false});
  }

 private:
  int64_t StepOf(int64_t turn) const { return shape_.reverse ? shape_.steps - 1 - turn : turn; }

  const RecurrenceShape& shape_;
  const Ints& places_;
  Emission& emission_;
  const DType dtype_;
};

template <typename P>
bool Takes(const P& recurrence, DType dtype) {
  return !recurrence.shape.variation && TakesWideFloats(recurrence, dtype);
}

Ids Rewrite(const Recurrence& recurrence, Ids inputs, const Rewriter& rewriter) {
  using enum Recurrence::Operand;
  runtime::ProgramBuilder& builder = rewriter.builder;
  Ids operands;
  for (const int64_t place : recurrence.places) operands.push_back(place < 0 ? -1 : inputs[place]);
  const RecurrenceShape& shape = recurrence.shape;
  const Shape gates = {shape.steps, shape.batch, GateCount(shape.cell) * shape.hidden};
  Id& fed = operands[kInput];
  const Id weights = builder.Transpose(std::exchange(operands[kInputWeights], -1), {1, 0});
  fed = shape.features > 0
            ? builder.Apply(ops::Primitive::Of(primitives::Product()), {fed, weights})[0]
            : builder.Broadcast(builder.Constant(Tensor::Scalar(builder.TypeOf(fed).dtype, 0)),
                                gates);
  if (operands[kBias] >= 0)
    fed = rewriter.Element(ops::ElementOp::kAdd, fed, std::exchange(operands[kBias], -1));
  FedRecurrence own = {{shape, primitives::DropAbsent(operands, [](Id id) { return id < 0; })}};
  own.shape.features = 0;
  return builder.Add(std::move(own), builder.Dense(operands));
}

void LowerForward(const FedRecurrence& recurrence, Emission& emission) {
  using enum Recurrence::Operand;
  const RecurrenceShape& shape = recurrence.shape;
  const DType dtype = emission.input(0).dtype;
  const int64_t hidden = shape.hidden;
  const Turns turns(shape, recurrence.places, emission);
  const std::optional<Place> states = turns.Result(0);
  const std::optional<Place> cells = turns.Result(1);
  const std::optional<Place> saved = turns.Result(2);
  turns.Start(turns.Operand(kInitialH), turns.Before(states, 0));
  turns.Start(turns.Operand(kInitialC), turns.Before(cells, 0));

  struct Phase {
    const char* call;
    int gates;
    int first_gate = 0;  // Beyond 0, it multiplies what the phase before it has saved.
  };
  const std::vector<Phase> kPhases[] = {{{"Plain<false>", 1}},
                                        {{"Plain<true>", 1}},
                                        {{"GruGates", 2}, {"GruState", 1, 2}},
                                        {{"GruResetAfter", 3}},
                                        {{"Lstm", 4}}};
  for (int64_t turn = 0; turn < shape.steps; ++turn) {
    for (const Phase& phase : kPhases[static_cast<int>(shape.cell)]) {
      const int pitch = PowerOfTwoFor(phase.gates, 1, 4);
      const bool is_later = phase.first_gate > 0;
      const Place state = is_later ? turns.At(saved, turn, 4).value().After(3 * hidden, dtype)
                                   : turns.Before(states, turn).value();
      const Place weights =
          turns.Operand(kWeights).value().After(phase.first_gate * hidden * hidden, dtype);
      const auto declare = [&](PieceWriter& writer) {
        const std::string size = writer.Size(hidden);
        return Substitute("const auto right = GatesOfUnits<$0, $1, $2>($3, $4);\n", phase.gates,
                          pitch, hidden % 4 == 0 && weights.Aligns(4, dtype) ? 4 : 1,
                          writer.Reads(weights, dtype), size) +
               Substitute("const StepForward<$0> cell = {$1, $2, $3, $4, $5, $6, $7, $8, $9};\n",
                          TypeName(dtype), size,
                          writer.Reads(turns.At(turns.Operand(kInput), turn, GateCount(shape.cell)),
                                       dtype),
                          writer.Reads(turns.Operand(kExtra), dtype),
                          turns.Active(writer, kActive, turn),
                          writer.Reads(turns.Before(states, turn), dtype),
                          writer.Reads(turns.Before(cells, turn), dtype),
                          writer.Writes(turns.Before(states, turn + 1), dtype),
                          writer.Writes(turns.Before(cells, turn + 1), dtype),
                          writer.Updates(turns.At(saved, turn, 4), dtype));
      };
      turns.Add(turns.TilesFor(pitch * hidden, hidden),
                {state, dtype, shape.batch, (is_later ? 4 : 1) * hidden, hidden, 1}, declare, pitch,
                phase.call);
    }
  }
}

// A kernel multiplies the gates' gradients of the turn after its own, and then goes back through
// its cell. So the first has nothing to multiply, and one more ends with the initial state.
void LowerBackward(const RecurrenceBp& partner, Emission& emission) {
  using enum RecurrenceBp::Operand;
  const RecurrenceShape& shape = partner.shape;
  const DType dtype = emission.input(0).dtype;
  const int64_t hidden = shape.hidden;
  const int gates = GateCount(shape.cell);
  const bool is_lstm = shape.cell == Cell::kLstm;
  const Turns turns(shape, partner.places, emission);
  const std::optional<Place> d_fed = turns.Result(0);
  const std::optional<Place> d_recurrent = turns.Result(1);
  turns.Start(turns.Operand(kDLastH), turns.Result(2));
  turns.Start(turns.Operand(kDLastC), turns.Result(3));

  // `count` gates from `first` on, of the turn `from`, go through the weights.
  const auto add = [&](int64_t turn, const char* call, int64_t from, int first, int count) {
    const int64_t depth = count * hidden;
    const Place gradients =
        turns.At(d_recurrent ? d_recurrent : d_fed, std::min(from, shape.steps - 1), gates).value();
    const Place weights = turns.Operand(kWeights).value().After(first * hidden * hidden, dtype);
    const auto declare = [&](PieceWriter& writer) {
      std::string text =
          Substitute("const auto right = $0;\n",
                     MatrixText{weights, dtype, hidden, 1, depth, hidden}.Write(writer));
      absl::SubstituteAndAppend(
          &text, "const StepBack<$0> cell = {$1, $2, $3, $4, $5, $6, $7, ", TypeName(dtype),
          writer.Size(hidden), turns.Active(writer, kActive, turn),
          writer.Reads(turns.Before(turns.Operand(kStates), turn), dtype),
          writer.Reads(turns.Before(turns.Operand(kCells), turn), dtype),
          writer.Reads(turns.Before(turns.Operand(is_lstm ? kCells : kStates), turn + 1), dtype),
          writer.Reads(turns.At(turns.Operand(kSaved), turn, 4), dtype),
          writer.Reads(turns.At(turns.Operand(kDStates), turn), dtype));
      return text + Substitute("$0, $1, $2, $3};\n",
                               writer.Updates(turns.At(d_fed, turn, gates), dtype),
                               writer.Updates(turns.At(d_recurrent, turn, gates), dtype),
                               writer.Updates(turns.Result(2), dtype),
                               writer.Updates(turns.Result(3), dtype));
    };
    turns.Add(turns.TilesFor(hidden, depth),
              {gradients.After(first * hidden, dtype), dtype, shape.batch, gates * hidden,
               from < shape.steps ? depth : 0, 1},
              declare, 1, call);
  };
  constexpr const char* kCalls[] = {"Plain<false>", "Plain<true>", "Gru<false>", "Gru<true>",
                                    "Lstm"};
  const int recurrent = shape.cell == Cell::kGru ? 2 : gates;
  for (int64_t turn = shape.steps; turn-- > 0;) {
    add(turn, kCalls[static_cast<int>(shape.cell)], turn + 1, 0, recurrent);
    if (shape.cell == Cell::kGru) add(turn, "GruReset", turn, 2, 1);
  }
  if (emission.wanted(2)) add(0, "Initial", 0, 0, recurrent);
}

}  // namespace

void AddRecurrenceLowerings(Lowerings& lowerings) {
  lowerings.Add<Recurrence>({Takes, Rewrite});
  lowerings.Add<FedRecurrence>({.lower = LowerForward});
  lowerings.Add<RecurrenceBp>({.takes = Takes, .lower = LowerBackward});
}

}  // namespace flatgrad::cuda
