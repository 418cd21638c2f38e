// Joins a depthwise layer with the activation and the pointwise layer before it.
#pragma once

#include <optional>

#include "backends/cpu/lowering/convolution.h"

namespace flatgrad::cpu {

// Whether a pointwise layer's result is so wide and so large that it is worth keeping out of
// memory.
bool Expands(const primitives::Convolution& pointwise);

std::optional<ops::Instruction> TakeInExpansion(const CpuConvolution& depthwise,
                                                const Reading& reading);

}  // namespace flatgrad::cpu
