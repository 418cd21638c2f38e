// First values for parameters that name an initializer in place of holding any.
//
// With `fan_in` the product of all sizes but the last and `fan_out` the last size (for a vector,
// both are its length):
//   zeros, ones
//   uniform         in ±1/sqrt(fan_in), as PyTorch starts a linear layer
//   glorot_uniform  in ±sqrt(6/(fan_in + fan_out))
//   he_uniform      in ±sqrt(6/fan_in)
//   normal          with mean 0 and deviation 1
#pragma once

#include "flatgrad/graph/graph.h"

namespace flatgrad {

// Refuses an unknown name.
void CheckInitializer(absl::string_view initializer);

// Gives values to every parameter that has none. They depend only on the seed and on the
// parameter's name and type.
void InitializeParameters(Graph& graph, uint64_t seed);

}  // namespace flatgrad
