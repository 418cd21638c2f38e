// Looks backwards from a value at the nodes that made it. Internal.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "graph/graph.h"

namespace flatgrad {

// It knows the values that the graph has when it is made; nodes may be appended meanwhile. Ops go
// by the names that the nodes spell. runtime::Walk knows their synonyms too.
class NodeWalk {
 public:
  using Ops = std::initializer_list<absl::string_view>;
  using MainName = absl::string_view (*)(absl::string_view op);

  explicit NodeWalk(
      const Graph& graph, MainName main_name = [](absl::string_view op) { return op; })
      : graph_(graph), producers_(graph.Producers()), main_name_(main_name) {}

  int IndexOf(ValueId value) const { return producers_[value]; }  // -1 for a leaf.

  // Whether the node has a first operand, and its op is a built-in one of `names`.
  bool Is(const Node& node, Ops names) const {
    return !node.inputs.empty() && node.inputs[0] != kNoValue &&
           std::ranges::count(names, main_name_(node.op)) > 0 &&
           graph_.FindFunction(node.op) == nullptr;
  }

  // The node whose first output is `value`, if it is one of `names`; else null.
  const Node* MadeBy(ValueId value, Ops names) const {
    if (value == kNoValue || producers_[value] < 0) return nullptr;
    const Node& node = graph_.nodes[producers_[value]];
    return node.outputs[0] == value && Is(node, names) ? &node : nullptr;
  }

  // Follows first operands for as long as the ops are among `names`.
  ValueId Skip(ValueId value, Ops names) const {
    while (const Node* node = MadeBy(value, names)) value = node->inputs[0];
    return value;
  }

 private:
  const Graph& graph_;
  const std::vector<int> producers_;
  const MainName main_name_;
};

inline Attr AttrOr(const Node& node, absl::string_view name, const Attr& fallback) {
  const Attr* given = node.attrs.Find(name);
  return given == nullptr ? fallback : *given;
}

inline ValueId OperandOf(const Node& node, size_t index) {
  return index < node.inputs.size() ? node.inputs[index] : kNoValue;
}

}  // namespace flatgrad
