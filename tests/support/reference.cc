#include "tests/support/reference.h"

#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {

absl::StatusOr<std::vector<Tensor>> EvaluateReference(const Graph& graph, const NamedTensors& fed,
                                                      absl::Span<const ValueId> outputs,
                                                      const ReferenceOptions& options) {
  return Guarded([&] {
    const Vocabulary vocabulary(graph);
    const std::vector<bool> needed = graph.Ancestors(outputs);
    vocabulary.Check(needed);
    std::vector<Tensor> values(graph.value_count());
    for (const Leaf& leaf : graph.leaves) {
      if (!needed[leaf.value]) continue;
      const auto found = fed.find(graph.NameOf(leaf.value));
      const Tensor& tensor = found != fed.end() ? found->second : leaf.data;
      if (!tensor) Refuse(Quoted(graph.NameOf(leaf.value)), " has no value");
      values[leaf.value] =
          options.float64 && IsFloat(tensor.dtype()) ? tensor.Cast(kFloat64) : tensor;
    }
    for (const Node& node : graph.nodes) {
      if (!ProducesAny(node, needed)) continue;
      std::vector<Tensor> operands;
      for (const ValueId input : node.inputs) {
        operands.push_back(input == kNoValue ? Tensor() : values[input]);
      }
      std::vector<Tensor> results = EvaluateNode(vocabulary, node, operands, options.control);
      for (size_t index = 0; index < results.size(); ++index) {
        if (results[index]) values[node.outputs[index]] = std::move(results[index]);
      }
    }
    std::vector<Tensor> results;
    for (const ValueId output : outputs) results.push_back(values[output]);
    return results;
  });
}

}  // namespace flatgrad::runtime
