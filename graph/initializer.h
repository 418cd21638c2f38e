// First values for parameters that name an initializer in place of holding any.
//
// With `fan_in` and `fan_out` as fans.h counts them:
//   zeros, ones
//   uniform         in ±1/sqrt(fan_in), as PyTorch starts a linear layer
//   glorot_uniform  in ±sqrt(6/(fan_in + fan_out))
//   he_uniform      in ±sqrt(6/fan_in)
//   normal          with mean 0 and deviation 1
#pragma once

#include "graph/graph.h"

namespace flatgrad {

// Refuses an unknown name.
void CheckInitializer(absl::string_view initializer);

// Gives values to every parameter that has none. They depend only on the seed and on the
// parameter's name, type and fans.
void InitializeParameters(Graph& graph, uint64_t seed);

// For resuming a checkpoint of flatgrad 1.0, which counted fans by shape alone. Each parameter that
// holds what InitializeParameters draws with `seed`, or with none, gets what that release drew.
void RedrawAsVersion1(Graph& graph, uint64_t seed);

}  // namespace flatgrad
