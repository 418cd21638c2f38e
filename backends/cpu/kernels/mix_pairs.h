// ops/primitives/mix_pairs.h on rows of float32.
#pragma once

#include <array>
#include <cstdint>

#include "ops/primitives/mix_pairs.h"

namespace flatgrad::kernels {

// Of x, own and other. Each row is dense, and so is all of the result.
struct MixedRows {
  std::array<const float*, 3> data;
  std::array<int64_t, 3> row_steps;
};

using MixPairsLoop = void (*)(primitives::MixPairs mix, MixedRows from, float* to, int64_t rows,
                              int64_t columns);
MixPairsLoop FindMixPairsLoop();

}  // namespace flatgrad::kernels
