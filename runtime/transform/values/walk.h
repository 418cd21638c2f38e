// Looks backwards from a value at the nodes that made it, and forwards at what follows from it.
// Internal.
//
// It may come before any op has checked the nodes, so it trusts neither their operands nor their
// attributes.
#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "graph/graph.h"
#include "ops/language/registry.h"

namespace flatgrad::runtime {

using ops::OpKind;

// The record of a node's op, which it may call by a synonym. Null for a partner, a custom op, or a
// call of one of `graph`'s functions.
const ops::Op* BuiltinOf(const Graph& graph, const Node& node);

// The attribute if it is of the fallback's type, and else the fallback.
Attr TypedAttr(const Node& node, absl::string_view name, const Attr& fallback);

// It knows the values that the graph has when it is made; nodes may be appended meanwhile.
class Walk {
 public:
  // One op by its main name, or all that are of some kinds. A pass that only looks through a node
  // asks for kinds, and so serves new ops too.
  struct Choice {
    constexpr Choice(const char* op) : name(op) {}
    constexpr Choice(absl::string_view op) : name(op) {}
    constexpr Choice(OpKind op_kinds) : kinds(op_kinds) {}

    absl::string_view name;
    OpKind kinds = OpKind::kOther;
  };
  using Ops = std::initializer_list<Choice>;

  // The longest chain of nodes that is followed from one port, so that many ports stay cheap.
  static constexpr int kMostSteps = 64;

  explicit Walk(const Graph& graph);

  const Graph& graph() const { return graph_; }
  int IndexOf(ValueId value) const { return producers_[value]; }  // -1 for a leaf.
  const Leaf* LeafOf(ValueId value) const;                        // Null for any other value.

  // Whether the node has a first operand, and its op is a built-in one among `ops`.
  bool Is(const Node& node, Ops ops) const;
  // The node whose first output is `value`, if it is among `ops`; else null.
  const Node* MadeBy(ValueId value, Ops ops) const;
  // Follows first operands for as long as the nodes are among `ops`.
  ValueId Skip(ValueId value, Ops ops) const;

  // The stored tensor that `value` shows through at most kMostSteps nodes of `kinds`; else null.
  const Leaf* StoredBehind(ValueId value, OpKind kinds = OpKind::kSameOrder) const;
  // From the node's second operand, or else its attribute. Empty if it has neither, and unset if it
  // is computed.
  std::optional<Ints> ListOf(const Node& node, absl::string_view name) const;

 private:
  const Graph& graph_;
  const std::vector<int> producers_;
  std::vector<int> leaves_;  // For each value, the index of its leaf, or -1.
};

// For each value, whether it is among `sources` or depends on any of them.
std::vector<bool> Descendants(const Graph& graph, absl::Span<const ValueId> sources);

// The inputs that a batch has samples for, and their descendants.
std::vector<ValueId> SampledInputs(const Graph& graph, const NamedTensors& batch);
std::vector<bool> SampledValues(const Graph& graph, const NamedTensors& batch);

}  // namespace flatgrad::runtime
