// What the lowering of products asks of that of convolutions.
#pragma once

#include <optional>

#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {

// A product with one matrix is a pass of a pointwise convolution, which can skip the zeros that a
// ReLU leaves. Gives the product in that form, if it has such an operand and is likely to gain.
std::optional<Id> AsRectifiedConvolution(Id a, Id b, ProgramBuilder& builder);

}  // namespace flatgrad::cpu
