// Recurrent layers, with the operands and attributes that ONNX gives them.
#include <utility>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/checks.h"
#include "ops/support/recurrence.h"

namespace flatgrad::ops {
namespace {

enum LayerOperand : uint8_t { kX, kW, kR, kBias, kLengths, kInitialH, kInitialC, kPeepholes };
constexpr const char* kLimits[] = {"clip", "cell_clip"};

struct CellKind {
  const char* name;
  int64_t gates;
  std::vector<std::string> activations;  // For one direction, by default.
};

class Layer {
 public:
  Layer(const Call& call, CellKind cell) : call_(call), cell_(std::move(cell)) {
    const int direction = call.Choice("direction", {"forward", "reverse", "bidirectional"});
    directions_ = direction == 2 ? 2 : 1;
    reverse_ = direction == 1;
    const int64_t layout = call.Int("layout");
    Require(layout == 0 || layout == 1, "layout is ", layout,
            ", but must be 0 (steps first) or 1 (batch first).");
    batch_first_ = layout == 1;
    for (const char* limit : kLimits) {
      Require(!call.Has(limit) || call.Float(limit) > 0, limit,
              " must be above 0; leave it out for none.");
    }
    CheckShapes();
    ReadActivations();
  }

  Exprs Run() const {
    std::vector<Exprs> results = steps_ * batch_ * hidden_ == 0 ? Empty() : RunDirections();
    Exprs outputs;
    for (size_t index = 0; index < results[0].size(); ++index) {
      const int axis = (index == 0 ? 1 : 0) + (batch_first_ ? 1 : 0);
      Exprs pieces;
      for (const Exprs& result : results) {
        pieces.push_back(ExpandDims(index == 0 ? Reordered(result[0]) : result[index], axis));
      }
      outputs.push_back(Concat(pieces, axis));
    }
    return outputs;
  }

 private:
  bool is_lstm() const { return cell_.gates == 4; }
  // Between the user's layout and steps or directions first.
  Expr Reordered(Expr x) const { return x && batch_first_ ? SwapAxes(x, 0, 1) : x; }

  void ExpectShape(LayerOperand operand, const Shape& shape, absl::string_view meaning) const {
    if (!call_[operand] || call_[operand].shape() == shape) return;
    Refuse(call_.op().inputs[operand].name, " is ", ToString(call_[operand]), ", but must be ",
           flatgrad::ToString(shape), ", which is [", meaning, "], for x: ", ToString(call_[kX]),
           ".");
  }

  void CheckShapes() {
    if (call_[kX].rank() != 3 || call_[kR].rank() != 3) {
      Refuse("x and r need 3 axes each, but are ", ToString(call_[kX]), " and ",
             ToString(call_[kR]), ".");
    }
    steps_ = call_[kX].dim(batch_first_ ? 1 : 0);
    batch_ = call_[kX].dim(batch_first_ ? 0 : 1);
    hidden_ = call_[kR].dim(2);
    if (call_.Has("hidden_size") && call_.Int("hidden_size") != hidden_) {
      Refuse("hidden_size is ", call_.Int("hidden_size"), ", but r: ", ToString(call_[kR]), " has ",
             hidden_, " hidden units.");
    }
    const int64_t width = cell_.gates * hidden_;
    const std::string gates = absl::StrCat("directions, ", cell_.gates, " * hidden, ");
    ExpectShape(kR, {directions_, width, hidden_}, gates + "hidden");
    ExpectShape(kW, {directions_, width, call_[kX].dim(2)}, gates + "features");
    ExpectShape(kBias, {directions_, 2 * width},
                absl::StrCat("directions, ", 2 * cell_.gates, " * hidden"));
    ExpectShape(kLengths, {batch_}, "batch");
    ExpectShape(kPeepholes, {directions_, 3 * hidden_}, "directions, 3 * hidden");
    for (const LayerOperand state : {kInitialH, kInitialC}) {
      if (batch_first_) {
        ExpectShape(state, {batch_, directions_, hidden_}, "batch, directions, hidden");
      } else {
        ExpectShape(state, {directions_, batch_, hidden_}, "directions, batch, hidden");
      }
    }
    CheckShape({steps_, batch_, width});
  }

  // The lists of alphas and betas are used up, in order, by the activations that take one.
  void ReadActivations() {
    const size_t count = cell_.activations.size();
    std::vector<std::string> names;
    if (call_.Has("activations")) names = call_.attr("activations").AsStrings();
    if (names.empty()) {
      for (size_t i = 0; i < 2 * count; ++i) names.push_back(cell_.activations[i % count]);
    }
    // ONNX's own default for an RNN names two, whatever the direction.
    Require(names.size() == directions_ * count || names.size() == 2 * count, "activations has ",
            names.size(), " names, but needs ", count, " for each of ", directions_,
            " directions.");
    const auto given = [&](const char* name) {
      return call_.Has(name) ? call_.attr(name).AsFloats() : std::vector<double>();
    };
    const std::vector<double> alphas = given("activation_alpha");
    const std::vector<double> betas = given("activation_beta");
    size_t alpha = 0;
    size_t beta = 0;
    for (const std::string& name : names) {
      recurrence::Activation activation = recurrence::FindActivation(name);
      if (activation.parameter_count > 0 && alpha < alphas.size())
        activation.alpha = alphas[alpha++];
      if (activation.parameter_count > 1 && beta < betas.size()) activation.beta = betas[beta++];
      activations_.push_back(activation);
    }
  }

  Attrs RecurrenceAttrs(int direction) const {
    std::vector<std::string> names;
    std::vector<double> alphas;
    std::vector<double> betas;
    const size_t count = cell_.activations.size();
    for (const auto& activation : absl::MakeSpan(activations_).subspan(direction * count, count)) {
      names.emplace_back(activation.name);
      alphas.push_back(activation.alpha);
      betas.push_back(activation.beta);
    }
    Attrs attrs = {
        {"cell", cell_.name},   {"reverse", reverse_ || direction == 1},
        {"activations", names}, {"alphas", alphas},
        {"betas", betas},       {"input_forget", is_lstm() && call_.Bool("input_forget")}};
    for (const char* limit : kLimits) {
      if (call_.Has(limit)) attrs.Set(limit, call_.Float(limit));
    }
    return attrs;
  }

  // Each direction's share of an operand.
  Exprs ByDirection(LayerOperand operand) const {
    const bool is_state = operand == kInitialH || operand == kInitialC;
    const Expr x = is_state ? Reordered(call_[operand]) : call_[operand];
    if (!x) return Exprs(directions_);
    Exprs pieces = directions_ == 1 ? Exprs{x} : Split(x, 0, {1, 1});
    for (Expr& piece : pieces) piece = Squeeze(piece, 0);
    return pieces;
  }

  // With no step to take, the states stay as they are.
  std::vector<Exprs> Empty() const {
    const auto zeros = [&](const Shape& shape) {
      return Full(call_[kX], {call_[kX].dtype(), shape}, 0);
    };
    std::vector<Exprs> results(directions_, {zeros({steps_, batch_, hidden_})});
    for (int state = kInitialH; state <= (is_lstm() ? kInitialC : kInitialH); ++state) {
      const Exprs initial = ByDirection(static_cast<LayerOperand>(state));
      for (int d = 0; d < directions_; ++d) {
        results[d].push_back(initial[d] && !call_[kLengths] ? initial[d]
                                                            : zeros({batch_, hidden_}));
      }
    }
    return results;
  }

  // The bias that joins the input's product, and the one that a reset gate scales, if any.
  std::pair<Expr, Expr> Biases(Expr both) const {
    const Exprs halves = Split(both, 0, Ints(2, cell_.gates * hidden_));
    if (absl::string_view(cell_.name) != "gru_reset_after") return {halves[0] + halves[1], Expr()};
    const Exprs recurrent = Split(halves[1], 0, {2 * hidden_, hidden_});
    return {halves[0] + Concat({recurrent[0], ZerosLike(recurrent[1])}, 0), recurrent[1]};
  }

  std::vector<Exprs> RunDirections() const {
    Expr x = Reordered(call_[kX]);
    Expr active;
    if (call_[kLengths]) {
      active = Emit(primitives::ActiveSteps{steps_}, {Cast(call_[kLengths], kInt64)})[0];
      x = Where(active, x, 0);  // Padding may hold anything, even NaN.
    }
    const Exprs w = ByDirection(kW);
    const Exprs r = ByDirection(kR);
    const Exprs bias = ByDirection(kBias);
    const Exprs initial_h = ByDirection(kInitialH);
    const Exprs initial_c = ByDirection(kInitialC);
    Exprs extra = ByDirection(kPeepholes);
    std::vector<Exprs> results;
    for (int d = 0; d < directions_; ++d) {
      const auto [outer, inner] = bias[d] ? Biases(bias[d]) : std::pair<Expr, Expr>();
      if (inner) extra[d] = inner;
      Exprs result = ApplyAll("recurrence",
                              {x, w[d], r[d], outer, initial_h[d], initial_c[d], extra[d], active},
                              RecurrenceAttrs(d), is_lstm() ? 3 : 2);
      for (size_t index = 0; active && index < result.size(); ++index) {
        result[index] =
            Where(index == 0 ? active : Squeeze(Slice(active, 0, 0, 1), 0), result[index], 0);
      }
      results.push_back(std::move(result));
    }
    return results;
  }

  const Call& call_;
  CellKind cell_;
  int directions_ = 1;
  bool reverse_ = false;
  bool batch_first_ = false;
  int64_t steps_ = 0;
  int64_t batch_ = 0;
  int64_t hidden_ = 0;
  std::vector<recurrence::Activation> activations_;
};

Exprs Rnn(const Call& call) { return Layer(call, {"rnn", 1, {"tanh"}}).Run(); }

Exprs Gru(const Call& call) {
  const char* cell = call.Int("linear_before_reset") != 0 ? "gru_reset_after" : "gru";
  return Layer(call, {cell, 3, {"sigmoid", "tanh"}}).Run();
}

Exprs Lstm(const Call& call) { return Layer(call, {"lstm", 4, {"sigmoid", "tanh", "tanh"}}).Run(); }

// Fills in what the three layers share, before their own operands and attributes.
Op RecurrentLayer(Op op) {
  op.kind = OpKind::kRecurrence;
  op.inputs.insert(
      op.inputs.begin(),
      {"x", Weight("w", Port::kRowPerOutput), Weight("r", Port::kRowPerOutput),
       Optional(Weight("b")), Optional(Index("sequence_lens")), Optional(FirstState("initial_h"))});
  op.attrs.insert(op.attrs.begin(), {{"direction", "forward"},
                                     {"layout", 0},
                                     OptionalAttr("hidden_size", AttrType::kInt),
                                     OptionalAttr("clip", AttrType::kFloat),
                                     OptionalAttr("activations", AttrType::kStrings),
                                     OptionalAttr("activation_alpha", AttrType::kFloats),
                                     OptionalAttr("activation_beta", AttrType::kFloats)});
  return op;
}

}  // namespace

void AddRecurrentOps(OpRegistry& registry) {
  registry.Add(RecurrentLayer({
      .name = "rnn",
      .doc = "Runs ONNX's RNN, h = f(x w' + h r' + b), over x [steps, batch, features], or batch "
             "first with layout=1. y is [steps, directions, batch, hidden]. Past a row's length y "
             "is 0 and x is not read, and a length of 0 gives a last state of 0. clip bounds the "
             "input of each gate.",
      .outputs = {"y", "y_h"},
      .expand = Rnn,
      .samples = {R"([3,1,1]{1,2,3} [1,1,1]{2} [1,1,1]{0.5} [1,2]{1,-2} activations=["Relu"] )"
                  "-> [3,1,1,1]{1,3.5,6.75} [1,1,1]{6.75}",
                  R"([3,1,1]{1,2,3} [1,1,1]{1} [1,1,1]{1} _ int32[1]{2} direction="reverse" )"
                  R"(activations=["Affine"] activation_alpha=[2] activation_beta=[1] )"
                  "-> [3,1,1,1]{13,5,0} [1,1,1]{13}",
                  R"([3,2,2] [2,3,2] [2,3,3]~-1..1 [2,6] _ [2,2,3] direction="bidirectional")",
                  "[0,2,2] [1,3,2] [1,3,3] _ _ [1,2,3]"},
      .rejects = {{"[3,2] [1,3,2] [1,3,3]", "3 axes"},
                  {"[3,2,2] [1,3,2] [1,3,3] _ int32[2]{1,4}", "sequence_lens[1] is 4"},
                  {"[3,2,2] [1,3,2] [1,3,3] hidden_size=4", "hidden_size is 4"},
                  {R"([3,2,2] [1,3,2] [1,3,3] activations=["Swish"])", "is unknown"}},
  }));
  registry.Add(RecurrentLayer({
      .name = "gru",
      .doc = "Runs ONNX's GRU, whose gates are in the order z, r, h. Shapes and lengths are as "
             "for rnn. PyTorch's GRU has linear_before_reset=1.",
      .outputs = {"y", "y_h"},
      .attrs = {{"linear_before_reset", 0}},
      .expand = Gru,
      .samples =
          {"[2,1,1]{1,-1} [1,3,1]{0.5,-1,2} [1,3,1]{1,0.5,-2} [1,6]{0,1,0,0.5,0,1} -> "
           "[2,1,1,1]{0.2676114,-0.2390605} [1,1,1]{-0.2390605}",
           "[2,1,1]{1,-1} [1,3,1]{0.5,-1,2} [1,3,1]{1,0.5,-2} [1,6]{0,1,0,0.5,0,1} "
           "linear_before_reset=1 -> [2,1,1,1]{0.2653414,-0.2485785} [1,1,1]{-0.2485785}",
           R"([3,2,2] [1,9,2] [1,9,3]~-1..1 [1,18] int32[2]{3,1} [1,2,3] direction="reverse")",
           "[2,3,2] [2,6,2] [2,6,2]~-1..1 [2,12] int32[2]{2,0} [2,2,2] layout=1 "
           R"(direction="bidirectional" linear_before_reset=1)"},
      .rejects = {{"[3,2,2] [1,9,4] [1,9,3]", "must be [1,9,2]"}},
  }));
  registry.Add(RecurrentLayer({
      .name = "lstm",
      .doc = "Runs ONNX's LSTM, whose gates are in the order i, o, f, c, and whose peepholes p "
             "are in the order i, o, f. Shapes and lengths are as for rnn. input_forget makes f "
             "= 1 - i. cell_clip bounds each new cell state.",
      .inputs = {Optional(FirstState("initial_c")), Optional(Weight("p"))},
      .outputs = {"y", "y_h", "y_c"},
      .attrs = {{"input_forget", false}, OptionalAttr("cell_clip", AttrType::kFloat)},
      .expand = Lstm,
      .samples = {"[2,1,1]{1,-1} [1,4,1]{0.5,-1,2,1} [1,4,1]{1,0.5,-2,-1} -> "
                  "[2,1,1,1]{0.1187309,-0.2039095} [1,1,1]{-0.2039095} [1,1,1]{-0.2818322}",
                  "[2,1,1]{1,-1} [1,4,1]{0.5,-1,2,1} [1,4,1]{1,0.5,-2,-1} _ _ _ [1,1,1]{2} "
                  "[1,3]{0.5,-1,1} clip=1.25 input_forget=true -> "
                  "[2,1,1,1]{0.1730055,0.01271731} [1,1,1]{0.01271731} [1,1,1]{0.01708365}",
                  "[1,1,1]{0} [1,4,1]{1,1,1,1} [1,4,1]{1,1,1,1} _ _ _ [1,1,1]{6} cell_clip=1 -> "
                  "[1,1,1,1]{0.38079707797788} [1,1,1]{0.38079707797788} [1,1,1]{1}",
                  "[3,2,2] [2,8,2] [2,8,2]~-1..1 [2,16] int32[2]{2,3} [2,2,2] [2,2,2] "
                  R"(direction="bidirectional")",
                  "[2,3,2] [1,8,2] [1,8,2]~-1..1 _ _ _ [2,1,2] [1,6] layout=1 "
                  R"(activations=["Softsign","Elu","Softplus"])"},
      .rejects = {{"[3,2,2] [1,8,2] [1,8,2] _ _ [1,3,2]", "initial_h is float32[1,3,2]"},
                  {R"([3,2,2] [1,8,2] [1,8,2] activations=["Tanh"])", "needs 3"}},
  }));
  registry.Add({
      .name = "recurrence",
      .doc = "Steps through one direction of a recurrent layer; see support/recurrence.h.",
      .inputs = {"x", "w", "r", Optional("bias"), Optional("initial_h"), Optional("initial_c"),
                 Optional("extra"), Optional(Condition("active"))},
      .outputs = {"states", "last_h", "last_c"},
      .attrs = {RequiredAttr("cell", AttrType::kString),
                RequiredAttr("activations", AttrType::kStrings),
                RequiredAttr("alphas", AttrType::kFloats),
                RequiredAttr("betas", AttrType::kFloats),
                OptionalAttr("clip", AttrType::kFloat),
                OptionalAttr("cell_clip", AttrType::kFloat),
                {"reverse", false},
                {"input_forget", false}},
      .internal = true,
      .expand = recurrence::Unrolled,
      .fast = recurrence::Fused,
      .fast_bp = recurrence::FusedBp,
      .samples =
          {R"([2,1,1]{1,2} [1,1]{1} [1,1]{3} cell="rnn" activations=["relu"] alphas=[0] betas=[0] )"
           "outputs:2 -> [2,1,1]{1,5} [1,1]{5}"},
  });
}

}  // namespace flatgrad::ops
