// Reads stored operands off a graph's nodes, for from_nodes.h above all. Internal.
#pragma once

#include <optional>
#include <vector>

#include "graph/signature.h"
#include "graph/walk.h"

namespace flatgrad {

// No op has checked the nodes yet, so it trusts neither their operands nor their attributes.
class NodeReader : public NodeWalk {
 public:
  // The longest chain of nodes that is followed from one port, so that many ports stay cheap.
  static constexpr int kMostSteps = 64;

  explicit NodeReader(const Graph& graph);

  const Graph& graph() const { return graph_; }
  const Leaf* LeafOf(ValueId value) const { return value == kNoValue ? nullptr : leaves_[value]; }
  // The parameter or constant that `value` shows, perhaps in another shape or dtype; else null.
  const Leaf* StoredBehind(ValueId value) const;
  // From the node's operand or else its attribute. Empty if it has neither, unset if it is
  // computed.
  std::optional<Ints> ListOf(const Node& node, absl::string_view name, size_t operand = 1) const;

 private:
  const Graph& graph_;
  std::vector<const Leaf*> leaves_;
};

// The attribute if it is of the fallback's type, and else the fallback.
Attr TypedAttr(const Node& node, absl::string_view name, const Attr& fallback);

// Sets an entry that says nothing yet.
template <typename Value>
void Note(std::optional<Stated<Value>>& entry, Value value, Basis basis) {
  if (!entry) entry = Stated<Value>{std::move(value), std::move(basis), /*from_nodes=*/true};
}

// Whether the leaf is an input that must be fed, and is not declared as a scalar.
bool TakesSamples(const Leaf& leaf);

void NoteBatchAxes(const NodeReader& reader, Ports& ports);
void NoteOwnScaling(const NodeReader& reader, Ports& ports);
void NoteOutput(const NodeReader& reader, ValueId value, OutputMeaning& meaning);

}  // namespace flatgrad
