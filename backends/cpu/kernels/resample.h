// Multiplies lines by a sparse matrix, for ops/primitives/resample.h. Each sum has one order, and
// Resample allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/lines.h"

namespace flatgrad::kernels {

using primitives::Lines;

// Row r holds the entries from starts[r] up to starts[r + 1].
struct SparseMatrix {
  std::vector<int64_t> starts = {0};
  std::vector<int64_t> columns;
  std::vector<double> weights;

  int64_t rows() const { return static_cast<int64_t>(starts.size()) - 1; }
};

SparseMatrix Transposed(const SparseMatrix& matrix, int64_t columns);

void Resample(const Lines& lines, const SparseMatrix& matrix, const std::byte* x, std::byte* y,
              const Workers& workers);

}  // namespace flatgrad::kernels
