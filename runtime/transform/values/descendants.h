// Which of a graph's values follow from its data. Internal.
#pragma once

#include <vector>

#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// For each value, whether it is among `sources` or depends on any of them.
std::vector<bool> Descendants(const Graph& graph, absl::Span<const ValueId> sources);

// The inputs that `data` has samples for, and their descendants.
std::vector<ValueId> SampledInputs(const Graph& graph, const Dataset& data);
std::vector<bool> SampledValues(const Graph& graph, const Dataset& data);

// Whether any operand of `node` is marked.
bool ReadsAny(const Node& node, const std::vector<bool>& marked);

}  // namespace flatgrad::runtime
