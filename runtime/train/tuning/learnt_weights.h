// Tells weights that have learnt something from those that an initializer has just drawn. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::runtime {

// Initializers draw all of a matrix's elements alike, so its rows, and its columns, differ in size
// only by chance. Training makes some far larger than others. False for a matrix too small to tell.
bool LooksLearnt(const Tensor& weights);

// Whether that holds for at least half of the matrices and filters that `values` depend on.
bool MostLookLearnt(const Graph& graph, absl::Span<const ValueId> values);

}  // namespace flatgrad::runtime
