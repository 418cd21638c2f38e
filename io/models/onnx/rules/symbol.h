// Arithmetic for the adapters that write an op out as a formula.
#pragma once

#include "base/refusal.h"
#include "io/models/onnx/rules/onnx_node.h"

namespace flatgrad::importers::onnx_format {

// A value of the graph. Each operation on it adds a helper of `node`.
struct Symbol {
  OnnxNode& node;
  std::string name;

  Symbol Apply(absl::string_view op, Attrs attrs = {}) const {
    return {node, node.Helper(op, {name}, std::move(attrs))};
  }
  Symbol Apply(absl::string_view op, const Symbol& other) const {
    return {node, node.Helper(op, {name, other.name})};
  }
  // These two have this value's dtype.
  Symbol Numbers(Tensor values) const {
    return Symbol{node, node.Constant("number", std::move(values))}.Apply("cast_like", *this);
  }
  Symbol Number(double number) const { return Numbers(Tensor::Scalar(kFloat64, number)); }

  Symbol operator+(const Symbol& y) const { return Apply("add", y); }
  Symbol operator-(const Symbol& y) const { return Apply("subtract", y); }
  Symbol operator*(const Symbol& y) const { return Apply("multiply", y); }
  Symbol operator/(const Symbol& y) const { return Apply("divide", y); }
  Symbol operator+(double y) const { return *this + Number(y); }
  Symbol operator*(double y) const { return *this * Number(y); }

  // Gives this value the name of an output of the node, unless the node leaves that one out.
  void Define(size_t output) const {
    if (output >= node.outputs.size() || node.outputs[output].empty()) return;
    node.draft.builder.AddNode("identity", {name}, {node.outputs[output]}, {}, node.name);
  }
};

inline Symbol InputOf(OnnxNode& node, size_t index) {
  Require(node.HasInput(index), "input ", index, " is missing");
  return {node, node.inputs[index]};
}

// Makes `y` the node's one result. An attribute that is still there is refused by its op.
inline void Give(const Symbol& y) {
  y.node.op = "identity";
  y.node.inputs = {y.name};
}

}  // namespace flatgrad::importers::onnx_format
