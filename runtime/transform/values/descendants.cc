#include "runtime/transform/values/descendants.h"

#include <algorithm>

#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {

std::vector<bool> Descendants(const Graph& graph, absl::Span<const ValueId> sources) {
  std::vector<bool> marked = Marked(graph, sources);
  for (const Node& node : graph.nodes) {
    if (!ReadsAny(node, marked)) continue;
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) marked[output] = true;
    }
  }
  return marked;
}

std::vector<ValueId> SampledInputs(const Graph& graph, const Dataset& data) {
  std::vector<ValueId> inputs;
  for (const auto& [name, array] : data.first_sample()) {
    if (array.rank() > 0) inputs.push_back(graph.Find(name));
  }
  return inputs;
}

std::vector<bool> SampledValues(const Graph& graph, const Dataset& data) {
  return Descendants(graph, SampledInputs(graph, data));
}

bool ReadsAny(const Node& node, const std::vector<bool>& marked) {
  return std::ranges::any_of(node.inputs,
                             [&](ValueId value) { return value != kNoValue && marked[value]; });
}

}  // namespace flatgrad::runtime
