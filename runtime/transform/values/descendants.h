// Which of a graph's values follow from its data. Internal.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace flatgrad::runtime {

// For each value, whether it is among `sources` or depends on any of them.
std::vector<bool> Descendants(const Graph& graph, absl::Span<const ValueId> sources);

// The inputs that a batch has samples for, and their descendants.
std::vector<ValueId> SampledInputs(const Graph& graph, const NamedTensors& batch);
std::vector<bool> SampledValues(const Graph& graph, const NamedTensors& batch);

}  // namespace flatgrad::runtime
