// Gives a graph the weights that a user brings. Internal.
#pragma once

#include "graph/graph.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

// Arrays go by the module's names or by the graph's (module_weights.h), and need not be for every
// weight. But where one has no place, the result could be a mixture of two models: that is refused
// (refusal.h), and the graph stays as it was. An array for a part that the model plainly lacks only
// adds to `warnings`.
void LoadWeights(Graph& graph, const NamedTensors& arrays, absl::Span<const ValueId> new_head,
                 Warnings& warnings);

}  // namespace flatgrad::runtime
