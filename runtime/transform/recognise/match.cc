#include "runtime/transform/recognise/match.h"

#include <algorithm>

namespace flatgrad::runtime {

Facts FactsOf(const Graph& graph, absl::Span<const ValueId> results, absl::Span<const ValueId> wrt,
              absl::Span<const Passed> passed) {
  const size_t count = graph.value_count();
  Facts facts{Walk(graph),
              std::vector<int>(count),
              std::vector<bool>(count),
              std::vector<bool>(count),
              std::vector<std::optional<double>>(count),
              std::vector<bool>(count)};
  for (const auto kept : {results.empty() ? absl::MakeConstSpan(graph.outputs) : results, wrt}) {
    for (const ValueId value : kept) ++facts.readers[value];
  }
  for (const ValueId value : wrt) facts.wanted[value] = true;
  facts.varies = facts.wanted;
  const std::vector<ValueId> inputs = graph.LeavesOf(LeafKind::kInput);
  for (size_t index = 0; index < passed.size(); ++index) {
    facts.varies[inputs[index]] = passed[index].varies;
    facts.numbers[inputs[index]] = passed[index].number;
  }
  for (const Node& node : graph.nodes) {
    // Asking for a shape reads no element.
    if (node.op == "shape_of" && graph.FindFunction(node.op) == nullptr) continue;
    for (const ValueId input : node.inputs) {
      if (input != kNoValue) ++facts.readers[input];
    }
    if (ReadsAny(node, facts.varies)) MarkOutputs(node, facts.varies);
  }
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kConstant && leaf.data && leaf.data.size() == 1 &&
        !facts.varies[leaf.value]) {
      facts.numbers[leaf.value] = leaf.data.DoubleAt(0);
      facts.has_axes[leaf.value] = !leaf.data.shape().empty();
    }
  }
  return facts;
}

const Node* Match::TakeAnyOutput(ValueId value, Walk::Ops names) {
  const int index = facts_.walk.IndexOf(value);
  if (index < 0) return nullptr;
  const Node& node = facts_.walk.graph().nodes[index];
  if (!facts_.walk.Is(node, names) || model_.FindFunction(node.op) != nullptr) return nullptr;
  pieces_.push_back(index);
  return &node;
}

const Node* Match::Take(ValueId value, Walk::Ops names, size_t operands) {
  const Node* node = TakeAnyOutput(value, names);
  if (node == nullptr ||
      (node->outputs.size() == 1 && node->inputs.size() >= operands &&
       std::count(node->inputs.begin(), node->inputs.begin() + operands, kNoValue) == 0)) {
    return node;
  }
  pieces_.pop_back();
  return nullptr;
}

bool Match::Try(absl::FunctionRef<bool()> attempt) {
  const size_t count = pieces_.size();
  if (attempt()) return true;
  pieces_.resize(count);
  return false;
}

bool Match::TakeEitherWay(ValueId value, absl::string_view op,
                          absl::FunctionRef<bool(ValueId, ValueId)> attempt) {
  return Try([&] {
    const Node* node = Take(value, {op}, 2);
    return node != nullptr && (Try([&] { return attempt(node->inputs[0], node->inputs[1]); }) ||
                               attempt(node->inputs[1], node->inputs[0]));
  });
}

}  // namespace flatgrad::runtime
