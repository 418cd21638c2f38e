#include "runtime/transform/weights/untie.h"

#include "base/joined.h"
#include "graph/signature.h"

namespace flatgrad::runtime {

void Untie(Graph& graph, absl::Span<const ValueId> values,
           absl::Span<const ValueId> possible_copies, const Evaluator& evaluator) {
  const auto all = Joined<std::vector<ValueId>>({values.begin(), values.end()}, possible_copies);
  const std::vector<Tensor> results = evaluator.Prepare(graph, all)({});
  const absl::Span<const Tensor> originals = absl::MakeSpan(results).first(values.size());
  const std::vector<int> producers = graph.Producers();
  std::vector<bool> is_stored(graph.value_count());
  for (size_t index = 0; index < all.size(); ++index) {
    const auto is_same = [&](const Tensor& original) { return original.Identical(results[index]); };
    const int producer = producers[all[index]];
    const bool is_copy = index >= values.size();
    if (is_copy && (std::ranges::count_if(originals, is_same) != 1 ||
                    (producer >= 0 && graph.nodes[producer].outputs.size() != 1))) {
      continue;
    }
    const Tensor& data = is_copy ? *std::ranges::find_if(originals, is_same) : results[index];
    Leaf& leaf = producer < 0 ? *graph.FindLeaf(all[index]) : graph.leaves.emplace_back();
    leaf = {LeafKind::kParameter, all[index], data.dtype(), data.shape(), data};
    is_stored[leaf.value] = true;
  }
  std::erase_if(graph.nodes, [&](const Node& node) { return ProducesAny(node, is_stored); });
  graph.EditSignature().tensors.tied.clear();
}

}  // namespace flatgrad::runtime
