// First values for parameters that name an initializer in place of holding any.
//
// With `fan_in` and `fan_out` from a weight's Fans:
//   zeros, ones
//   uniform         in ±1/sqrt(fan_in), as PyTorch starts a linear layer
//   glorot_uniform  in ±sqrt(6/(fan_in + fan_out))
//   he_uniform      in ±sqrt(6/fan_in)
//   normal          with mean 0 and deviation 1
#pragma once

#include "graph/tensor.h"

namespace flatgrad {

// How many inputs and outputs each of a weight's elements lies between.
struct Fans {
  double in = 1;
  double out = 1;

  bool operator==(const Fans&) const = default;
};

// Refuses an unknown name.
void CheckInitializer(absl::string_view initializer);

// The same `key` gives the same values.
Tensor DrawValues(absl::string_view initializer, const TensorType& type, Fans fans, uint64_t key);

}  // namespace flatgrad
