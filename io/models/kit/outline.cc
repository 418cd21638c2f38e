#include "io/models/kit/outline.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "base/refusal.h"

namespace flatgrad::importers {

ValueIds Gather(const Graph& graph, const std::vector<int>& producers,
                absl::FunctionRef<bool(ValueId)> inside, Piece& piece) {
  ValueIds others;
  std::set<int> nodes;
  absl::flat_hash_set<ValueId> seen(piece.inputs.begin(), piece.inputs.end());
  for (ValueIds waiting = piece.outputs; !waiting.empty();) {
    const ValueId value = waiting.back();
    waiting.pop_back();
    if (value == kNoValue || !seen.insert(value).second) continue;
    if (!inside(value)) {
      others.push_back(value);
    } else if (nodes.insert(producers[value]).second) {
      const ValueIds& inputs = graph.nodes[producers[value]].inputs;
      waiting.insert(waiting.end(), inputs.begin(), inputs.end());
    }
  }
  piece.nodes.assign(nodes.begin(), nodes.end());
  return others;
}

Graph Extract(const Graph& graph, const Piece& piece) {
  Graph copy;
  const auto define = [&](ValueId value) {
    return value == kNoValue ? value : copy.Intern(graph.NameOf(value));
  };
  const auto use = [&](ValueId value) {
    if (value == kNoValue) return value;
    const ValueId found = copy.Find(graph.NameOf(value));
    if (found != kNoValue) return found;
    Refuse(Quoted(graph.NameOf(value)), " is used outside the subgraph that defines it");
  };
  for (const ValueId input : piece.inputs) copy.leaves.push_back({.value = define(input)});
  for (const Leaf& leaf : piece.leaves) copy.leaves.emplace_back(leaf).value = define(leaf.value);
  for (const int index : piece.nodes) {
    Node& node = copy.nodes.emplace_back(graph.nodes[index]);
    std::ranges::transform(node.inputs, node.inputs.begin(), use);
    std::ranges::transform(node.outputs, node.outputs.begin(), define);
  }
  for (const ValueId output : piece.outputs) copy.outputs.push_back(use(output));
  return copy;
}

}  // namespace flatgrad::importers
