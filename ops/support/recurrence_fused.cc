// A recurrence and its partner as one kernel each.
#include "backends/cpu/kernels/recurrence.h"
#include "ops/support/optional_operands.h"
#include "ops/support/recurrence.h"

namespace flatgrad::ops::recurrence {
namespace {

using kernels::Cell;
using kernels::RecurrenceShape;

std::optional<Cell> FusedCell(const Call& call) {
  using Names = std::vector<std::string>;
  if (call[kInput].dtype() != kFloat32 || call.Has("clip") || call.Has("cell_clip") ||
      call.Bool("input_forget"))
    return {};
  const std::string& cell = call.String("cell");
  const Names activations = call.attr("activations").AsStrings();
  if (activations == Names{"tanh"}) return Cell::kTanh;
  if (activations == Names{"relu"}) return Cell::kRelu;
  if (activations == Names{"sigmoid", "tanh"})
    return cell == "gru" ? Cell::kGru : Cell::kGruResetAfter;
  if (activations == Names{"sigmoid", "tanh", "tanh"} && !call[kExtra]) return Cell::kLstm;
  return {};
}

std::optional<RecurrenceShape> FusedShape(const Call& call) {
  const std::optional<Cell> cell = FusedCell(call);
  if (!cell) return {};
  const Expr x = call[kInput];
  RecurrenceShape shape = {*cell, x.dim(0), x.dim(1), call[kWeights].dim(1), call.Bool("reverse")};
  if (FeedingStepByStepPays(shape, x.dim(2))) shape.features = x.dim(2);
  return shape;
}

Attrs AttrsOf(const RecurrenceShape& shape) {
  return {{"cell", static_cast<int>(shape.cell)},
          {"sizes", Ints{shape.steps, shape.batch, shape.hidden, shape.features}},
          {"reverse", shape.reverse}};
}

kernels::Recurrence RecurrenceOf(const Attrs& attrs) {
  const Ints sizes = attrs.at("sizes").AsInts();
  return kernels::Recurrence({static_cast<Cell>(attrs.at("cell").AsInt()), sizes[0], sizes[1],
                              sizes[2], attrs.at("reverse").AsBool(), sizes[3]});
}

// Gives a kernel room in its scratch for an output that it needs though nobody reads it.
class NeededOutput {
 public:
  NeededOutput(const KernelSpec& spec, int index, Kernel& kernel)
      : index_(index), offset_bytes_(spec.wanted[index] ? -1 : kernel.scratch_bytes) {
    if (offset_bytes_ >= 0)
      kernel.scratch_bytes += RoundUp(spec.outputs[index].bytes(), kAlignmentBytes);
  }
  float* In(const KernelCall& call) const {
    if (offset_bytes_ < 0) return call.output<float>(index_);
    return reinterpret_cast<float*>(call.scratch + offset_bytes_);
  }

 private:
  int index_;
  int64_t offset_bytes_;
};

Kernel NeedsOf(const kernels::Recurrence& recurrence) {
  return {.scratch_bytes = recurrence.scratch_bytes(),
          .thread_scratch_bytes = recurrence.thread_scratch_bytes(),
          .flops = recurrence.flops(),
          .splits = true};
}

// The operands and outputs of both are in the order of their structs in kernels/recurrence.h.
Kernel MakeForward(const KernelSpec& spec) {
  const kernels::Recurrence recurrence = RecurrenceOf(spec.attrs);
  Kernel kernel = NeedsOf(recurrence);
  const NeededOutput states(spec, 0, kernel);
  kernel.run = [recurrence, states, in = OperandPlaces(spec.attrs)](const KernelCall& call) {
    recurrence.Forward(
        {in.Find(call, 0), in.Find(call, 1), in.Find(call, 2), in.Find(call, 3), in.Find(call, 4),
         in.Find<bool>(call, 5), states.In(call), call.output<float>(1), call.output<float>(2),
         in.Find(call, 6), in.Find(call, 7)},
        call.scratch, call.workers);
  };
  return kernel;
}

Kernel MakeBackward(const KernelSpec& spec) {
  const kernels::Recurrence recurrence = RecurrenceOf(spec.attrs);
  Kernel kernel = NeedsOf(recurrence);
  const NeededOutput d_fed(spec, 0, kernel);
  std::optional<NeededOutput> d_recurrent;
  if (spec.outputs[1].size() > 0) d_recurrent.emplace(spec, 1, kernel);
  kernel.run = [recurrence, d_fed, d_recurrent,
                in = OperandPlaces(spec.attrs)](const KernelCall& call) {
    recurrence.Backward(
        {in.Find(call, 0), in.Find(call, 1), in.Find(call, 2), in.Find(call, 3),
         in.Find<bool>(call, 4), in.Find(call, 5), in.Find(call, 6), in.Find(call, 7),
         d_fed.In(call), d_recurrent ? d_recurrent->In(call) : nullptr, call.output<float>(2),
         call.output<float>(3)},
        call.scratch, call.workers);
  };
  return kernel;
}

Kernel MakePacking(const KernelSpec& spec) {
  return {.run =
              [gates = spec.inputs[0]](const KernelCall& call) {
                kernels::PackGates({call.input<float>(0), {gates.strides[1], gates.strides[2]}},
                                   gates.strides[0], gates.shape[0], gates.shape[1], gates.shape[2],
                                   call.output<float>(0), call.workers);
              },
          .splits = true};
}

constexpr Primitive kForward = {"recurrence", MakeForward};
constexpr Primitive kBackward = {"recurrence_bp", MakeBackward};
constexpr Primitive kPacking = {"pack_gates", MakePacking,
                                [](int, const Layout&, const Attrs&) { return true; }};

// A step of its own, so that constant weights are packed once for good.
Expr Packed(Expr weights, int64_t hidden, bool transposed) {
  const Expr gates = Reshape(weights, {-1, hidden, weights.dim(1)});
  const int64_t elements = kernels::FindGemmBlocks<float>().PackedElements(weights.dim(1), hidden);
  return Emit(kPacking, {transposed ? SwapAxes(gates, 1, 2) : gates},
              {{kFloat32, {gates.dim(0), elements}}})[0];
}

// The kernel fills in zeros by itself.
Expr UnlessZero(Expr x) { return x && x.Uniform() == 0.0 ? Expr() : x; }

struct History {
  Expr states;
  Expr cells;
  Expr saved;
};

History RunForward(const Call& call, const RecurrenceShape& shape) {
  const TensorType states = {kFloat32, {shape.steps + 1, shape.batch, shape.hidden}};
  const TensorType cells = shape.cell == Cell::kLstm ? states : TensorType{kFloat32, {0}};
  const TensorType saved = {kFloat32,
                            {shape.steps, shape.batch, SavedCount(shape.cell) * shape.hidden}};
  const bool feeds = shape.features > 0;
  const Exprs outputs =
      EmitWithGaps(kForward,
                   {feeds ? call[kInput] : Fed(call), Packed(call[kWeights], shape.hidden, true),
                    call[kExtra], UnlessZero(call[kInitialH]), UnlessZero(call[kInitialC]),
                    call[kActive], feeds ? Packed(call[kInputWeights], shape.hidden, true) : Expr(),
                    feeds ? call[kBias] : Expr()},
                   {states, cells, saved}, AttrsOf(shape));
  return {outputs[0], cells.size() > 0 ? outputs[1] : Expr(),
          saved.size() > 0 ? outputs[2] : Expr()};
}

// The gradient of w in x w', over all steps and rows as one product.
Expr WeightGradient(Expr upstream, Expr x) {
  const int64_t rows = x.dim(0) * x.dim(1);
  return MatMul(SwapAxes(Reshape(upstream, {rows, upstream.dim(2)}), 0, 1),
                Reshape(x, {rows, x.dim(2)}));
}

}  // namespace

Exprs Fused(const Call& call) {
  const std::optional<RecurrenceShape> shape = FusedShape(call);
  if (!shape) return {};
  const History history = RunForward(call, *shape);
  const auto last = [&](Expr x) {
    return Squeeze(Slice(x, 0, shape->reverse ? 0 : shape->steps, 1), 0);
  };
  Exprs results = {Slice(history.states, 0, shape->reverse ? 0 : 1, shape->steps),
                   last(history.states)};
  if (history.cells) results.push_back(last(history.cells));
  return results;
}

Exprs FusedBp(const Backward& call) {
  const std::optional<RecurrenceShape> shape = FusedShape(call);
  if (!shape) return {};
  const int64_t hidden = shape->hidden;
  const History history = RunForward(call, *shape);
  const auto upstream = [&](int index) {
    return call.HasUpstream(index) ? call.upstream(index) : Expr();
  };
  const bool reset_after = shape->cell == Cell::kGruResetAfter;
  const TensorType fed = {kFloat32, {shape->steps, shape->batch, call[kWeights].dim(0)}};
  const TensorType state = {kFloat32, {shape->batch, hidden}};
  const Exprs outputs = EmitWithGaps(
      kBackward,
      {Packed(call[kWeights], hidden, false), history.states, history.cells, history.saved,
       call[kActive], upstream(0), upstream(1), history.cells ? upstream(2) : Expr()},
      {fed, reset_after ? fed : TensorType{kFloat32, {0}}, state, state}, AttrsOf(*shape));

  const Expr d_recurrent = outputs[reset_after ? 1 : 0];
  const Expr before = Slice(history.states, 0, shape->reverse ? 1 : 0, shape->steps);
  Exprs gradients(kExtra + 1);
  gradients[kInput] = MatMul(outputs[0], call[kInputWeights]);
  gradients[kInputWeights] = WeightGradient(outputs[0], call[kInput]);
  if (call[kBias]) gradients[kBias] = Sum(outputs[0], {0, 1});
  if (shape->cell == Cell::kGru) {
    gradients[kWeights] = Concat({WeightGradient(Slice(d_recurrent, 2, 0, 2 * hidden), before),
                                  WeightGradient(Slice(d_recurrent, 2, 2 * hidden, hidden),
                                                 Slice(history.saved, 2, 3 * hidden, hidden))},
                                 0);
  } else {
    gradients[kWeights] = WeightGradient(d_recurrent, before);
  }
  if (call[kInitialH]) gradients[kInitialH] = outputs[2];
  if (call[kInitialC]) gradients[kInitialC] = outputs[3];
  if (call[kExtra]) gradients[kExtra] = Sum(Slice(d_recurrent, 2, 2 * hidden, hidden), {0, 1});
  return gradients;
}

}  // namespace flatgrad::ops::recurrence
