// The loops of ops/primitives/blend.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/blend.h"

namespace flatgrad::kernels {

using primitives::Blending;
using primitives::BlendPart;

// `first` and `second` are the other two, in the order of BlendPart.
void Blend(const Blending& blending, BlendPart part, const int64_t* indices, const std::byte* first,
           const std::byte* second, std::byte* result, const Workers& workers);

}  // namespace flatgrad::kernels
