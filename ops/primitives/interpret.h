// Runs one instruction with plain serial loops, and libm for floats. The reference evaluator is
// made of this, and the compiler folds small constants with it. Internal.
#pragma once

#include <vector>

#include "ops/primitives/instruction.h"

namespace flatgrad::runtime {

std::vector<Tensor> Interpret(const ops::Instruction& instruction, absl::Span<const Tensor> inputs,
                              absl::Span<const TensorType> results);

// A dense copy of the elements source[offset + sum(index[i] * strides[i])].
Tensor GatherStrided(const Tensor& source, const Shape& shape, IntSpan strides, int64_t offset);

// The strides that show an array of `shape` and `strides` broadcast to `to`.
Ints BroadcastStrides(IntSpan shape, IntSpan strides, IntSpan to);

}  // namespace flatgrad::runtime
