// The loop of ops/primitives/patch_winners.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/patch_winners.h"

namespace flatgrad::kernels {

void PatchWinners(const primitives::PatchWinners& image, const TensorType& type, const std::byte* x,
                  const int64_t* patches, int64_t count, int64_t* winners, const Workers& workers);

}  // namespace flatgrad::kernels
