// Optimizers of ai.onnx.preview.training, written out in element-wise nodes. Each takes a rate,
// a step count and then its tensors by kind: all the weights, all their gradients, all their
// states.
#include "flatgrad/graph/formats/onnx/op_table.h"
#include "flatgrad/graph/formats/onnx/symbol.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad::onnx_format {
namespace {

// What an optimizer knows about one tensor of weights, all in its dtype.
struct Step {
  Symbol rate;
  Symbol count;
  Symbol weights;
  Symbol gradient;  // With the term of weight decay.
  Symbol state;
};

// `update` gives the new weights and the new state.
void UpdateEach(OnnxNode& node, absl::FunctionRef<std::pair<Symbol, Symbol>(const Step&)> update) {
  const size_t count = node.outputs.size() / 2;
  Require(node.outputs.size() == 2 * count && node.inputs.size() == 2 + 3 * count, "it has ",
          node.inputs.size(), " inputs and ", node.outputs.size(),
          " outputs, which fit no number of weights");
  const double decay = node.Take("norm_coefficient", 0.0).AsFloat();
  if (!node.attrs.empty()) Unsupported("attribute " + node.attrs.begin()->name);
  const auto input = [&](size_t at) { return InputOf(node, at); };
  for (size_t index = 0; index < count; ++index) {
    const Symbol x = input(2 + index);
    const auto [weights, state] =
        update({input(0).Apply("cast_like", x), input(1).Apply("cast_like", x), x,
                x * decay + input(2 + count + index), input(2 + 2 * count + index)});
    weights.Define(index);
    state.Define(count + index);
  }
}

void Adagrad(OnnxNode& node) {
  const double slowing = node.Take("decay_factor", 0.0).AsFloat();
  const double epsilon = node.Take("epsilon", 1e-6).AsFloat();
  UpdateEach(node, [&](const Step& step) {
    const Symbol squares = step.state + step.gradient * step.gradient;
    const Symbol rate = step.rate / (step.count * slowing + 1);
    return std::pair(step.weights - rate * step.gradient / (squares.Apply("sqrt") + epsilon),
                     squares);
  });
}

void Momentum(OnnxNode& node) {
  const double alpha = node.TakeRequired("alpha").AsFloat();
  const double beta = node.TakeRequired("beta").AsFloat();
  const std::string mode = node.TakeRequired("mode").AsString();
  Require(mode == "standard" || mode == "nesterov", "mode is ", Quoted(mode),
          ", but must be standard or nesterov");
  UpdateEach(node, [&](const Step& step) {
    const Symbol is_later = step.count.Apply("greater", step.count.Number(0));
    const Symbol push = {node, node.Helper("where", {is_later.name, (step.gradient * beta).name,
                                                     step.gradient.name})};
    const Symbol velocity = step.state * alpha + push;
    const Symbol move = mode == "nesterov" ? step.gradient + velocity * alpha : velocity;
    return std::pair(step.weights - step.rate * move, velocity);
  });
}

constexpr Translation kTraining[] = {
    {"Adagrad", "", Adagrad},
    {"Momentum", "", Momentum},
};

}  // namespace

absl::Span<const Translation> TrainingTranslations() { return kTraining; }

}  // namespace flatgrad::onnx_format
