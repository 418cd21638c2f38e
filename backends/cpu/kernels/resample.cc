#include "backends/cpu/kernels/resample.h"

#include <algorithm>
#include <numeric>

#include "base/memory.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kPartElements = int64_t{1} << 14;  // Some microseconds, against one for a split.

// Rows `first` to `end` of the product of `matrix` with one [size, inner] slab.
template <typename T>
void ResampleRows(const SparseMatrix& matrix, int64_t first, int64_t end, int64_t inner,
                  const T* __restrict x, T* __restrict y) {
  const int64_t* const starts = matrix.starts.data();
  const int64_t* const columns = matrix.columns.data();
  const double* const weights = matrix.weights.data();
  for (int64_t row = first; row < end; ++row, y += inner) {
    if (inner == 1) {
      T sum = 0;
      for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
        sum += static_cast<T>(weights[entry]) * x[columns[entry]];
      }
      *y = sum;
      continue;
    }
    std::fill_n(y, inner, T{0});
    for (int64_t entry = starts[row]; entry < starts[row + 1]; ++entry) {
      const T weight = static_cast<T>(weights[entry]);
      const T* const source = x + columns[entry] * inner;
      for (int64_t i = 0; i < inner; ++i) y[i] += weight * source[i];
    }
  }
}

template <typename T>
void ResampleAs(const Lines& lines, const SparseMatrix& matrix, const std::byte* x, std::byte* y,
                const Workers& workers) {
  const int64_t rows = matrix.rows();
  const int64_t row_cost = (std::ssize(matrix.columns) / rows + 1) * lines.inner;
  workers.ForRanges(lines.outer * rows, DivideRoundingUp(kPartElements, row_cost),
                    [&](int64_t row, int64_t end, std::byte*) {
                      for (int64_t slab = row / rows; row < end; ++slab) {
                        const int64_t first = row - slab * rows;
                        const int64_t count = std::min(rows - first, end - row);
                        ResampleRows(
                            matrix, first, first + count, lines.inner,
                            reinterpret_cast<const T*>(x) + slab * lines.size * lines.inner,
                            reinterpret_cast<T*>(y) + row * lines.inner);
                        row += count;
                      }
                    });
}

}  // namespace

SparseMatrix Transposed(const SparseMatrix& matrix, int64_t columns) {
  SparseMatrix result = matrix;
  result.starts.assign(columns + 1, 0);
  for (const int64_t column : matrix.columns) ++result.starts[column + 1];
  std::partial_sum(result.starts.begin(), result.starts.end(), result.starts.begin());
  std::vector<int64_t> next = result.starts;
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    for (int64_t entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      const int64_t place = next[matrix.columns[entry]]++;
      result.columns[place] = row;
      result.weights[place] = matrix.weights[entry];
    }
  }
  return result;
}

void Resample(const Lines& lines, const SparseMatrix& matrix, const std::byte* x, std::byte* y,
              const Workers& workers) {
  (lines.dtype == kFloat32 ? ResampleAs<float> : ResampleAs<double>)(lines, matrix, x, y, workers);
}

}  // namespace flatgrad::kernels
