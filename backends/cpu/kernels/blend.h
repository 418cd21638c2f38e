// Weighted sums of a table's rows, which is what sampling an image between its pixels comes to.
//
// A table is [batch, size, width], indices and weights are [batch, count, taps], and rows are
// [batch, count, width]. The three kernels are the derivatives of one sum, that of
// rows[b, i, c] * weights[b, i, t] * table[b, indices[b, i, t], c]. A tap whose index is outside
// the table adds nothing.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "graph/dtype.h"

namespace flatgrad::kernels {

// Which of the three factors is computed from the other two.
enum class BlendPart : uint8_t { kTable, kWeights, kRows };

struct Blending {
  DType dtype;  // float32 or float64.
  int64_t batch;
  int64_t size;
  int64_t width;
  int64_t count;
  int64_t taps;
};

// `first` and `second` are the other two, in the order of BlendPart.
void Blend(const Blending& blending, BlendPart part, const int64_t* indices, const std::byte* first,
           const std::byte* second, std::byte* result, const Workers& workers);

}  // namespace flatgrad::kernels
