#include "runtime/transform/values/descendants.h"

#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {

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
