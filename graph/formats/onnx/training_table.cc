// Optimizers of ai.onnx.preview.training, written out in element-wise nodes. Each takes a rate,
// a step count and then its tensors by kind: all the weights, all their gradients, all their
// states.
#include "flatgrad/graph/formats/onnx/op_table.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad::onnx_format {
namespace {

// A value of the graph. Arithmetic on it adds helper nodes.
struct Value {
  OnnxNode& node;
  std::string name;

  Value Apply(absl::string_view op, const Value& other) const {
    return {node, node.Helper(op, {name, other.name})};
  }
  Value Number(double number) const {
    const Value wide = {node, node.Constant("number", Tensor::Scalar(kFloat64, number))};
    return wide.Apply("cast_like", *this);
  }
  Value Root() const { return {node, node.Helper("sqrt", {name})}; }
  Value operator+(const Value& y) const { return Apply("add", y); }
  Value operator-(const Value& y) const { return Apply("subtract", y); }
  Value operator*(const Value& y) const { return Apply("multiply", y); }
  Value operator/(const Value& y) const { return Apply("divide", y); }
  Value operator+(double y) const { return *this + Number(y); }
  Value operator*(double y) const { return *this * Number(y); }
};

// What an optimizer knows about one tensor of weights, all in its dtype.
struct Step {
  Value rate;
  Value count;
  Value weights;
  Value gradient;  // With the term of weight decay.
  Value state;
};

// `update` gives the new weights and the new state.
void UpdateEach(OnnxNode& node, absl::FunctionRef<std::pair<Value, Value>(const Step&)> update) {
  const size_t count = node.outputs.size() / 2;
  Require(node.outputs.size() == 2 * count && node.inputs.size() == 2 + 3 * count, "it has ",
          node.inputs.size(), " inputs and ", node.outputs.size(),
          " outputs, which fit no number of weights");
  const double decay = node.Take("norm_coefficient", 0.0).AsFloat();
  if (!node.attrs.empty()) Unsupported("attribute " + node.attrs.begin()->name);
  const auto input = [&](size_t at) { return Value{node, node.inputs[at]}; };
  for (size_t index = 0; index < count; ++index) {
    const Value x = input(2 + index);
    const auto [weights, state] =
        update({input(0).Apply("cast_like", x), input(1).Apply("cast_like", x), x,
                x * decay + input(2 + count + index), input(2 + 2 * count + index)});
    GraphBuilder& builder = node.draft.builder;
    builder.AddNode("identity", {weights.name}, {node.outputs[index]}, {}, node.name);
    builder.AddNode("identity", {state.name}, {node.outputs[count + index]}, {}, node.name);
  }
}

void Adagrad(OnnxNode& node) {
  const double slowing = node.Take("decay_factor", 0.0).AsFloat();
  const double epsilon = node.Take("epsilon", 1e-6).AsFloat();
  UpdateEach(node, [&](const Step& step) {
    const Value squares = step.state + step.gradient * step.gradient;
    const Value rate = step.rate / (step.count * slowing + 1);
    return std::pair(step.weights - rate * step.gradient / (squares.Root() + epsilon), squares);
  });
}

void Momentum(OnnxNode& node) {
  const double alpha = node.TakeRequired("alpha").AsFloat();
  const double beta = node.TakeRequired("beta").AsFloat();
  const std::string mode = node.TakeRequired("mode").AsString();
  Require(mode == "standard" || mode == "nesterov", "mode is ", Quoted(mode),
          ", but must be standard or nesterov");
  UpdateEach(node, [&](const Step& step) {
    const Value is_later = step.count.Apply("greater", step.count.Number(0));
    const Value push = {node, node.Helper("where", {is_later.name, (step.gradient * beta).name,
                                                    step.gradient.name})};
    const Value velocity = step.state * alpha + push;
    const Value move = mode == "nesterov" ? step.gradient + velocity * alpha : velocity;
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
