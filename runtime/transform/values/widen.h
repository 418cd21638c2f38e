// Makes a graph compute in float64, as a yardstick for its rounding. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::runtime {

// Stored floats, declared ones and those that attributes name become float64, in functions too.
void WidenFloats(Graph& graph);

}  // namespace flatgrad::runtime
