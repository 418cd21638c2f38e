// Looks backwards from a value at the nodes that made it. Internal.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "flatgrad/graph/graph.h"
#include "flatgrad/ops/registry.h"

namespace flatgrad::runtime {

// It knows the values that the graph has when it is made; nodes may be appended meanwhile.
class Walk {
 public:
  using Ops = std::initializer_list<absl::string_view>;

  explicit Walk(const Graph& graph) : graph_(graph), producers_(graph.Producers()) {}

  int IndexOf(ValueId value) const { return producers_[value]; }  // -1 for a leaf.

  // The node whose first output is `value`, if its op is a built-in one of `names`; else null.
  const Node* MadeBy(ValueId value, Ops names) const {
    if (value == kNoValue || producers_[value] < 0) return nullptr;
    const Node& node = graph_.nodes[producers_[value]];
    if (node.outputs[0] != value || node.inputs.empty() || node.inputs[0] == kNoValue) {
      return nullptr;
    }
    const ops::Op* op = ops::BuiltinOps().Find(node.op);
    const bool fits = op != nullptr && std::ranges::count(names, op->name) > 0;
    return fits && graph_.FindFunction(node.op) == nullptr ? &node : nullptr;
  }

  // Follows first operands for as long as the ops are among `names`.
  ValueId Skip(ValueId value, Ops names) const {
    while (const Node* node = MadeBy(value, names)) value = node->inputs[0];
    return value;
  }

 private:
  const Graph& graph_;
  const std::vector<int> producers_;
};

inline Attr AttrOr(const Node& node, absl::string_view name, const Attr& fallback) {
  const Attr* given = node.attrs.Find(name);
  return given == nullptr ? fallback : *given;
}

inline ValueId OperandOf(const Node& node, size_t index) {
  return index < node.inputs.size() ? node.inputs[index] : kNoValue;
}

}  // namespace flatgrad::runtime
