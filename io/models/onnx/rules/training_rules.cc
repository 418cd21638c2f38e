// Optimizers of ai.onnx.preview.training, written out in element-wise nodes. Each takes a rate,
// a step count and then its tensors by kind: all the weights, all their gradients, all their
// states.
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

// What an optimizer knows about one tensor of weights, all in its dtype.
struct Step {
  Value rate;
  Value count;
  Value weights;
  Value gradient;  // With the term of weight decay.
  Values states;
};

// `update` gives the new weights and then the new states.
void UpdateEach(OnnxNode& node, size_t states, absl::FunctionRef<Values(const Step&)> update) {
  const size_t count = node.outputs.size() / (1 + states);
  Require(
      node.outputs.size() == (1 + states) * count && node.inputs.size() == 2 + (2 + states) * count,
      "it has ", node.inputs.size(), " inputs and ", node.outputs.size(),
      " outputs, which fit no number of weights");
  const double decay = node.Take("norm_coefficient", 0.0).AsFloat();
  node.RequireNoAttributes();
  for (size_t index = 0; index < count; ++index) {
    const Value x = node[2 + index];
    Step step = {CastLike(node[0], x), CastLike(node[1], x), x,
                 x * decay + node[2 + count + index]};
    for (size_t state = 0; state < states; ++state) {
      step.states.push_back(node[2 + (2 + state) * count + index]);
    }
    const Values results = update(step);
    for (size_t kind = 0; kind <= states; ++kind) node.Define(kind * count + index, results[kind]);
  }
}

// `later`, but `first` while the count is 0.
Value AfterFirst(const Step& step, Value later, Value first) {
  return Where(Apply("greater", {step.count, Like(step.count, 0)}), later, first);
}

void Adagrad(OnnxNode& node) {
  const double slowing = node.Take("decay_factor", 0.0).AsFloat();
  const double epsilon = node.Take("epsilon", 1e-6).AsFloat();
  UpdateEach(node, 1, [&](const Step& step) {
    const Value squares = step.states[0] + step.gradient * step.gradient;
    const Value rate = step.rate / (step.count * slowing + 1);
    return Values{step.weights - rate * step.gradient / (Sqrt(squares) + epsilon), squares};
  });
}

void Adam(OnnxNode& node) {
  const double alpha = node.Take("alpha", 0.9).AsFloat();
  const double beta = node.Take("beta", 0.999).AsFloat();
  const double epsilon = node.Take("epsilon", 1e-6).AsFloat();
  const double shrinking = node.Take("norm_coefficient_post", 0.0).AsFloat();
  UpdateEach(node, 2, [&](const Step& step) {
    const Value mean = step.states[0] * alpha + step.gradient * (1 - alpha);
    const Value square = step.states[1] * beta + step.gradient * step.gradient * (1 - beta);
    const auto filled = [&](double kept) {
      return Apply("pow", {Like(step.count, kept), step.count}) * -1 + 1;
    };
    const Value rate = AfterFirst(step, step.rate * Sqrt(filled(beta)) / filled(alpha), step.rate);
    const Value moved = step.weights - rate * mean / (Sqrt(square) + epsilon);
    return Values{moved * (1 - shrinking), mean, square};
  });
}

void Momentum(OnnxNode& node) {
  const double alpha = node.TakeRequired("alpha").AsFloat();
  const double beta = node.TakeRequired("beta").AsFloat();
  const std::string mode = node.TakeRequired("mode").AsString();
  Require(mode == "standard" || mode == "nesterov", "mode is ", Quoted(mode),
          ", but must be standard or nesterov");
  UpdateEach(node, 1, [&](const Step& step) {
    const Value push = AfterFirst(step, step.gradient * beta, step.gradient);
    const Value velocity = step.states[0] * alpha + push;
    const Value move = mode == "nesterov" ? step.gradient + velocity * alpha : velocity;
    return Values{step.weights - step.rate * move, velocity};
  });
}

constexpr OnnxRule kRules[] = {
    {"Adagrad", "", Adagrad},
    {"Adam", "", Adam},
    {"Momentum", "", Momentum},
};

}  // namespace

RuleTable TrainingRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format
