// A built-in op's partner is the same at any size, so a large node is judged on a corner of its
// operands, in time and memory that do not grow with it. Internal.
#pragma once

#include "runtime/debug/node_runner.h"

namespace flatgrad::debug {

struct Example {
  Tensors operands;
  Tensors results;
};

// Shortens all axes of one size together, the longest first, for as long as the node has over
// `most_elements` among its operands and results, or is a long recurrence, and still runs. A node
// with users' code in it stays whole, as do operands that are settings.
Example CornerOf(const NodeRunner& runner, const Use& use, Example whole, int64_t most_elements);

// The first elements along each axis; no tensor unless the shape fits inside.
Tensor Corner(const Tensor& tensor, const Shape& shape);

}  // namespace flatgrad::debug
