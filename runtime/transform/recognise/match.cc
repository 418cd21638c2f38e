#include "runtime/transform/recognise/match.h"

#include <algorithm>

namespace flatgrad::runtime {

Facts FactsOf(const Graph& graph, absl::Span<const ValueId> results,
              absl::Span<const ValueId> wrt) {
  const size_t count = graph.value_count();
  Facts facts{Walk(graph),
              std::vector<int>(count),
              std::vector<bool>(count),
              std::vector<bool>(count),
              std::vector<std::optional<double>>(count),
              std::vector<bool>(count)};
  for (const auto kept : {results, wrt, absl::MakeConstSpan(graph.outputs)}) {
    for (const ValueId value : kept) ++facts.readers[value];
  }
  for (const ValueId value : wrt) facts.wanted[value] = true;
  facts.varies = facts.wanted;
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

const Node* Match::Take(ValueId value, Walk::Ops names, size_t operands) {
  const Node* node = facts_.walk.MadeBy(value, names);
  if (node == nullptr || node->outputs.size() != 1 || node->inputs.size() < operands ||
      std::count(node->inputs.begin(), node->inputs.begin() + operands, kNoValue) > 0) {
    return nullptr;
  }
  pieces_.push_back(facts_.walk.IndexOf(value));
  return node;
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
