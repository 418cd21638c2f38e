#include "runtime/transform/batches/samples_first.h"

#include "base/refusal.h"
#include "graph/signature.h"
#include "runtime/execute/sessions/session_evaluator.h"

namespace flatgrad::runtime {

Graph SamplesFirst(Graph graph) {
  std::vector<Node> moves;
  for (Leaf& leaf : graph.leaves) {
    const std::string name = graph.NameOf(leaf.value);
    const int64_t axis = graph.signature().ports.BatchAxisOf(name);
    if (axis == 0 || leaf.kind != LeafKind::kInput || leaf.data) continue;
    moves.push_back(PutAfter(graph, leaf, "move_axis", {{"from", 0}, {"to", axis}}));
    graph.EditSignature().ports.inputs[name].batch_axis->value = 0;
    if (leaf.shape && axis < std::ssize(*leaf.shape)) {
      std::rotate(leaf.shape->begin(), leaf.shape->begin() + axis, leaf.shape->begin() + axis + 1);
    }
  }
  graph.nodes.insert(graph.nodes.begin(), moves.begin(), moves.end());
  return graph;
}

NamedTensors SamplesFirst(const Graph& graph, NamedTensors arrays) {
  for (auto& [name, array] : arrays) {
    const int64_t axis = graph.signature().ports.BatchAxisOf(name);
    if (axis == 0) continue;
    Require(axis < array.rank(), "input ", Quoted(name), " has its samples on axis ", axis,
            ", but its array is ", ToString(array.type()), ".");
    array = WithAxisMoved(array, axis, 0);
  }
  return arrays;
}

Tensor WithAxisMoved(const Tensor& array, int64_t from, int64_t to) {
  if (from == to) return array;
  Graph graph;
  const ValueId input = graph.Intern("array");
  graph.leaves.push_back({.value = input});
  const ValueId moved = graph.Append("move_axis", {input}, "moved", {{"from", from}, {"to", to}});
  return Trial(std::move(graph), {moved}).On({{"array", array}})[0];
}

std::string UnusedName(const Graph& graph, std::string wanted) {
  while (graph.Find(wanted) != kNoValue) wanted += '_';
  return wanted;
}

Node PutAfter(Graph& graph, Leaf& leaf, const std::string& op, Attrs attrs) {
  const std::string name = graph.NameOf(leaf.value);
  const ValueId old = leaf.value;
  graph.Rename(old, UnusedName(graph, absl::StrCat(name, ".", op)));
  leaf.value = graph.Intern(name);
  return {name, op, {leaf.value}, {old}, std::move(attrs)};
}

}  // namespace flatgrad::runtime
