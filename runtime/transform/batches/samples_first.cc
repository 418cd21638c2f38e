#include "runtime/transform/batches/samples_first.h"

#include "base/refusal.h"
#include "graph/batch_axis.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

Graph SamplesFirst(Graph graph) {
  std::vector<Node> moves;
  for (Leaf& leaf : graph.leaves) {
    const std::string name = graph.NameOf(leaf.value);
    const int64_t axis = graph.signature().ports.BatchAxisOf(name);
    if (axis <= 0 || leaf.kind != LeafKind::kInput || leaf.data) continue;
    moves.push_back(PutAfter(graph, leaf, "move_axis", {{"from", 0}, {"to", axis}}));
    graph.EditSignature().ports.inputs[name].batch_axis->value = 0;
    if (leaf.shape && axis < std::ssize(*leaf.shape)) {
      leaf.shape = WithAxisMoved(*leaf.shape, axis, 0);
    }
  }
  graph.nodes.insert(graph.nodes.begin(), moves.begin(), moves.end());
  return graph;
}

NamedTensors SamplesFirst(const Graph& graph, NamedTensors arrays) {
  for (auto& [name, array] : arrays) {
    const int64_t axis = graph.signature().ports.BatchAxisOf(name);
    if (axis <= 0) continue;
    Require(axis < array.rank(), "input ", Quoted(name), " has its samples on axis ", axis,
            ", but its array is ", ToString(array.type()), ".");
    array = WithAxisMoved(array, axis, 0);
  }
  return arrays;
}

Tensor TakeAlong(const Tensor& array, int64_t axis, IntSpan places) {
  const Tensor rows = WithAxisMoved(array, axis, 0);
  TensorType type = rows.type();
  type.shape[0] = std::ssize(places);
  Tensor taken = rows.size() > 0 ? Tensor::Uninitialized(type) : Tensor::Zeros(type);
  if (rows.size() > 0) CopyRows(rows, places, taken.mutable_data());
  return WithAxisMoved(taken, 0, axis);
}

int64_t FixedBatchOf(const Graph& graph, absl::Span<const Leaf* const> inputs,
                     const NamedTensors& arrays) {
  const Leaf* first = nullptr;
  int64_t fixed = kAnySize;
  for (const Leaf* leaf : inputs) {
    const std::string& name = graph.NameOf(leaf->value);
    const int64_t axis = graph.signature().ports.BatchAxisOf(name);
    if (axis == kNoBatchAxis || !arrays.contains(name)) continue;
    if (!leaf->shape || axis >= std::ssize(*leaf->shape)) continue;
    const int64_t size = (*leaf->shape)[axis];
    if (size == kAnySize) continue;
    if (first == nullptr) std::tie(first, fixed) = std::pair(leaf, size);
    Require(size > 0, "input ", Quoted(name), " is ", DeclaredType(*leaf),
            ", which has no room for a sample on axis ", axis, ".");
    Require(size == fixed, "input ", Quoted(graph.NameOf(first->value)), " is ",
            DeclaredType(*first), " and input ", Quoted(name), " is ", DeclaredType(*leaf),
            ", but training needs as many samples in each. ", kAxisAdvice);
  }
  return fixed;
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
