// How row-wise kernels share their rows among threads.
#pragma once

#include <algorithm>
#include <cstdint>

namespace flatgrad::kernels {

// A part takes about 5 us, against the 1 us that a split costs. Each row has a fixed cost of about
// 24 elements (vector_benchmark).
constexpr int64_t RowsPerPart(int64_t columns) {
  return std::max<int64_t>(1, 12288 / (columns + 24));
}

}  // namespace flatgrad::kernels
