// What the lowering of products asks of that of convolutions.
#pragma once

#include <optional>

#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {

// A product with one matrix is a pass of a pointwise convolution, which can skip the zeros that a
// ReLU leaves, and streams thin layers. Gives the product in that form, if it is likely to gain.
std::optional<Id> AsPointwiseConvolution(Id a, Id b, ProgramBuilder& builder);

}  // namespace flatgrad::cpu
