#include "runtime/transform/values/walk.h"

#include <algorithm>

#include "ops/vocabulary/control_ops.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {

const ops::Op* BuiltinOf(const Graph& graph, const Node& node) {
  return graph.FindFunction(node.op) == nullptr ? ControlOps().Find(node.op) : nullptr;
}

Attr TypedAttr(const Node& node, absl::string_view name, const Attr& fallback) {
  const Attr* given = node.attrs.Find(name);
  return given != nullptr && given->ConvertsTo(fallback.type()) ? *given : fallback;
}

Walk::Walk(const Graph& graph)
    : graph_(graph), producers_(graph.Producers()), leaves_(graph.value_count(), -1) {
  for (int index = 0; index < std::ssize(graph.leaves); ++index)
    leaves_[graph.leaves[index].value] = index;
}

const Leaf* Walk::LeafOf(ValueId value) const {
  return value == kNoValue || leaves_[value] < 0 ? nullptr : &graph_.leaves[leaves_[value]];
}

bool Walk::Is(const Node& node, Ops ops) const {
  const ops::Op* op = ops::BuiltinOps().Find(node.op);
  const auto fits = [&](Choice choice) { return op->name == choice.name || op->Is(choice.kinds); };
  return op != nullptr && OperandOf(node, 0) != kNoValue && std::ranges::any_of(ops, fits) &&
         graph_.FindFunction(node.op) == nullptr;
}

const Node* Walk::MadeBy(ValueId value, Ops ops) const {
  if (value == kNoValue || producers_[value] < 0) return nullptr;
  const Node& node = graph_.nodes[producers_[value]];
  return node.outputs[0] == value && Is(node, ops) ? &node : nullptr;
}

ValueId Walk::Skip(ValueId value, Ops ops) const {
  while (const Node* node = MadeBy(value, ops)) value = node->inputs[0];
  return value;
}

const Leaf* Walk::StoredBehind(ValueId value, OpKind kinds) const {
  for (int step = 0; step < kMostSteps; ++step) {
    const Node* node = MadeBy(value, {kinds});
    if (node == nullptr) break;
    value = node->inputs[0];
  }
  const Leaf* leaf = LeafOf(value);
  return leaf != nullptr && (leaf->kind != LeafKind::kInput || leaf->data) ? leaf : nullptr;
}

std::optional<Ints> Walk::ListOf(const Node& node, absl::string_view name) const {
  if (OperandOf(node, 1) == kNoValue) return TypedAttr(node, name, Ints{}).AsInts();
  const Leaf* leaf = StoredBehind(node.inputs[1]);
  if (leaf == nullptr || !leaf->data || leaf->data.size() > kMaxRank) return std::nullopt;
  Ints list;
  for (int64_t i = 0; i < leaf->data.size(); ++i) list.push_back(leaf->data.IntAt(i));
  return list;
}

std::vector<bool> Descendants(const Graph& graph, absl::Span<const ValueId> sources) {
  std::vector<bool> marked = Marked(graph, sources);
  for (const Node& node : graph.nodes) {
    if (ReadsAny(node, marked)) MarkOutputs(node, marked);
  }
  return marked;
}

std::vector<ValueId> SampledInputs(const Graph& graph, const NamedTensors& batch) {
  std::vector<ValueId> inputs;
  for (const auto& [name, array] : batch) {
    if (array.rank() > 0) inputs.push_back(graph.Find(name));
  }
  return inputs;
}

std::vector<bool> SampledValues(const Graph& graph, const NamedTensors& batch) {
  return Descendants(graph, SampledInputs(graph, batch));
}

}  // namespace flatgrad::runtime
