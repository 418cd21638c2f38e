// Draws the parameters that name an initializer (graph/initializer.h). A weight's fans are those in
// the first product, convolution or recurrence that takes it, also in a function and behind a cast,
// a transposition or a mask. Without one, the last size is `out` and the product of the others
// `in`.
#pragma once

#include "graph/graph.h"

namespace flatgrad {

// Gives values to every parameter that has none. They depend only on the seed and on the
// parameter's name, type and fans.
void InitializeParameters(Graph& graph, uint64_t seed);

// For resuming a checkpoint of flatgrad 1.0, which counted fans by shape alone. Each parameter that
// holds what InitializeParameters draws with `seed`, or with none, gets what that release drew.
void RedrawAsVersion1(Graph& graph, uint64_t seed);

}  // namespace flatgrad
