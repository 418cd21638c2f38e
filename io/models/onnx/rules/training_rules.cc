// Optimizers of ai.onnx.preview.training, written out in element-wise nodes. Each takes a rate,
// a step count and then its tensors by kind: all the weights, all their gradients, all their
// states.
#include "base/refusal.h"
#include "io/models/onnx/rules/op_table.h"
#include "io/models/onnx/rules/symbol.h"

namespace flatgrad::importers::onnx_format {
namespace {

// What an optimizer knows about one tensor of weights, all in its dtype.
struct Step {
  Symbol rate;
  Symbol count;
  Symbol weights;
  Symbol gradient;  // With the term of weight decay.
  std::vector<Symbol> states;
};

using Symbols = std::vector<Symbol>;

// `update` gives the new weights and then the new states.
void UpdateEach(OnnxNode& node, size_t states, absl::FunctionRef<Symbols(const Step&)> update) {
  const size_t count = node.outputs.size() / (1 + states);
  Require(
      node.outputs.size() == (1 + states) * count && node.inputs.size() == 2 + (2 + states) * count,
      "it has ", node.inputs.size(), " inputs and ", node.outputs.size(),
      " outputs, which fit no number of weights");
  const double decay = node.Take("norm_coefficient", 0.0).AsFloat();
  if (!node.attrs.empty()) Unsupported("attribute " + node.attrs.begin()->name);
  const auto input = [&](size_t at) { return InputOf(node, at); };
  for (size_t index = 0; index < count; ++index) {
    const Symbol x = input(2 + index);
    Step step = {input(0).Apply("cast_like", x), input(1).Apply("cast_like", x), x,
                 x * decay + input(2 + count + index)};
    for (size_t state = 0; state < states; ++state) {
      step.states.push_back(input(2 + (2 + state) * count + index));
    }
    const Symbols results = update(step);
    for (size_t kind = 0; kind <= states; ++kind) results[kind].Define(kind * count + index);
  }
}

// `later`, but `first` while the count is 0.
Symbol AfterFirst(const Step& step, const Symbol& later, const Symbol& first) {
  const Symbol is_later = step.count.Apply("greater", step.count.Number(0));
  return {later.node, later.node.Helper("where", {is_later.name, later.name, first.name})};
}

void Adagrad(OnnxNode& node) {
  const double slowing = node.Take("decay_factor", 0.0).AsFloat();
  const double epsilon = node.Take("epsilon", 1e-6).AsFloat();
  UpdateEach(node, 1, [&](const Step& step) {
    const Symbol squares = step.states[0] + step.gradient * step.gradient;
    const Symbol rate = step.rate / (step.count * slowing + 1);
    return Symbols{step.weights - rate * step.gradient / (squares.Apply("sqrt") + epsilon),
                   squares};
  });
}

void Adam(OnnxNode& node) {
  const double alpha = node.Take("alpha", 0.9).AsFloat();
  const double beta = node.Take("beta", 0.999).AsFloat();
  const double epsilon = node.Take("epsilon", 1e-6).AsFloat();
  const double shrinking = node.Take("norm_coefficient_post", 0.0).AsFloat();
  UpdateEach(node, 2, [&](const Step& step) {
    const Symbol mean = step.states[0] * alpha + step.gradient * (1 - alpha);
    const Symbol square = step.states[1] * beta + step.gradient * step.gradient * (1 - beta);
    const auto filled = [&](double kept) {
      return step.count.Number(kept).Apply("pow", step.count) * -1 + 1;
    };
    const Symbol rate =
        AfterFirst(step, step.rate * filled(beta).Apply("sqrt") / filled(alpha), step.rate);
    const Symbol moved = step.weights - rate * mean / (square.Apply("sqrt") + epsilon);
    return Symbols{moved * (1 - shrinking), mean, square};
  });
}

void Momentum(OnnxNode& node) {
  const double alpha = node.TakeRequired("alpha").AsFloat();
  const double beta = node.TakeRequired("beta").AsFloat();
  const std::string mode = node.TakeRequired("mode").AsString();
  Require(mode == "standard" || mode == "nesterov", "mode is ", Quoted(mode),
          ", but must be standard or nesterov");
  UpdateEach(node, 1, [&](const Step& step) {
    const Symbol push = AfterFirst(step, step.gradient * beta, step.gradient);
    const Symbol velocity = step.states[0] * alpha + push;
    const Symbol move = mode == "nesterov" ? step.gradient + velocity * alpha : velocity;
    return Symbols{step.weights - step.rate * move, velocity};
  });
}

constexpr Translation kTraining[] = {
    {"Adagrad", "", Adagrad},
    {"Adam", "", Adam},
    {"Momentum", "", Momentum},
};

}  // namespace

absl::Span<const Translation> TrainingTranslations() { return kTraining; }

}  // namespace flatgrad::importers::onnx_format
