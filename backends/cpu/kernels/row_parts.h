// How kernels that treat each row on its own share their rows out.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/pieces.h"

namespace flatgrad::kernels {

// With many threads, parts shrink to a quarter of RowsPerPart, about 1 us, so that each gets two.
inline int64_t RowsPerThreadPart(int64_t rows, int64_t columns, int threads) {
  const int64_t usual = RowsPerPart(columns);
  return std::clamp(DivideRoundingUp(rows, 2 * threads), DivideRoundingUp(usual, 4), usual);
}

}  // namespace flatgrad::kernels
