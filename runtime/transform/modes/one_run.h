// Training or inference mode for a graph that runs outside a trainer. Internal.
#pragma once

#include "runtime/transform/modes/modes.h"

namespace flatgrad::runtime {

// The key of a seed's run of that number.
Tensor KeyOfRun(uint64_t seed, uint64_t run);

// Gives that mode to each dropout and batch norm that `ends` need. In training, all random nodes
// draw from the returned keys. Their `step` is a constant, which a run may replace, and the other
// two follow from it.
std::optional<RandomKeys> SetModeOfRun(Graph& graph, absl::Span<const ValueId> ends, bool trains,
                                       Tensor key, Warnings* warnings);

}  // namespace flatgrad::runtime
