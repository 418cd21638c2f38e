// A built-in op's partner is the same at any size, so a large node is judged on a corner of its
// operands, in time and memory that do not grow with it. Internal.
#pragma once

#include "runtime/debug/node_runner.h"

namespace flatgrad::debug {

// float64 writes out each step of such a node, where float32 has one kernel.
bool IsLongRecurrence(const Node& node, absl::Span<const Tensor> operands);

struct Example {
  Tensors operands;
  Tensors results;
};

// Shortens all axes of one size together, the longest first, for as long as the node is large and
// still runs. A node with users' code in it stays whole, as do operands that are settings.
Example CornerOf(const NodeRunner& runner, const Use& use, Example whole);

// The first elements along each axis; no tensor unless the shape fits inside.
Tensor Corner(const Tensor& tensor, const Shape& shape);

}  // namespace flatgrad::debug
