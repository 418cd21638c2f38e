// Runs one instruction with plain serial loops, and libm for floats. The reference evaluator is
// made of this, and the compiler folds small constants with it. Internal.
#pragma once

#include <vector>

#include "ops/primitives/instruction.h"

namespace flatgrad::ops {

std::vector<Tensor> Interpret(const Instruction& instruction, absl::Span<const Tensor> inputs,
                              TypeSpan results);
// The same into given tensors, of which one at least is not empty.
void InterpretInto(const Instruction& instruction, absl::Span<const Tensor> inputs,
                   absl::Span<Tensor> outputs, const RunControl& control);

// A dense copy of the elements source[offset + sum(index[i] * strides[i])].
Tensor GatherStrided(const Tensor& source, const Shape& shape, IntSpan strides, int64_t offset);

}  // namespace flatgrad::ops
