#include "backends/cpu/kernels/resample.h"

#include <algorithm>
#include <numeric>

#include "base/memory.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kPartElements = int64_t{1} << 14;  // Some microseconds, against one for a split.

// Rows `first` to `end` of the products of `matrix` with kLines dense lines, which share the work
// of reading it.
template <int kLines, typename T>
void ResampleLines(const SparseMatrix& matrix, int64_t first, int64_t end, int64_t size,
                   const T* __restrict x, T* __restrict y) {
  const int64_t rows = matrix.rows();
  for (int64_t row = first; row < end; ++row) {
    T sums[kLines] = {};
    for (int64_t entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      const T weight = static_cast<T>(matrix.weights[entry]);
      for (int line = 0; line < kLines; ++line)
        sums[line] += weight * x[line * size + matrix.columns[entry]];
    }
    for (int line = 0; line < kLines; ++line) y[line * rows + row] = sums[line];
  }
}

// The same for one [size, inner] slab.
template <typename T>
void ResampleSlab(const SparseMatrix& matrix, int64_t first, int64_t end, int64_t inner,
                  const T* __restrict x, T* __restrict y) {
  for (int64_t row = first; row < end; ++row) {
    T* const sums = y + row * inner;
    std::fill_n(sums, inner, T{0});
    for (int64_t entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      const T weight = static_cast<T>(matrix.weights[entry]);
      const T* const source = x + matrix.columns[entry] * inner;
      for (int64_t i = 0; i < inner; ++i) sums[i] += weight * source[i];
    }
  }
}

// The same for the few channels of a picture, whose sums stay in registers.
template <int kInner, typename T>
void ResamplePixels(const SparseMatrix& matrix, int64_t first, int64_t end, const T* __restrict x,
                    T* __restrict y) {
  for (int64_t row = first; row < end; ++row) {
    T sums[kInner] = {};
    for (int64_t entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
      const T weight = static_cast<T>(matrix.weights[entry]);
      for (int i = 0; i < kInner; ++i) sums[i] += weight * x[matrix.columns[entry] * kInner + i];
    }
    for (int i = 0; i < kInner; ++i) y[row * kInner + i] = sums[i];
  }
}

// A part is some rows of some groups of slabs.
template <typename T>
void ResampleAs(const Lines& lines, const SparseMatrix& matrix, const std::byte* x, std::byte* y,
                const Workers& workers) {
  constexpr int kTogether = 8;
  const int64_t rows = matrix.rows();
  const int64_t group = lines.inner == 1 ? kTogether : 1;
  const int64_t row_cost = (std::ssize(matrix.columns) / rows + 1) * lines.inner * group;
  const auto resample = [&](int64_t at, int64_t end, std::byte*) {
    for (int64_t index = at / rows; at < end; at = ++index * rows) {
      const int64_t first = at - index * rows;
      const int64_t last = std::min(rows, end - index * rows);
      const int64_t slabs = std::min(group, lines.outer - index * group);
      const T* from = reinterpret_cast<const T*>(x) + index * group * lines.size * lines.inner;
      T* to = reinterpret_cast<T*>(y) + index * group * rows * lines.inner;
      if (lines.inner == 3) {
        ResamplePixels<3>(matrix, first, last, from, to);
      } else if (lines.inner > 1) {
        ResampleSlab(matrix, first, last, lines.inner, from, to);
      } else if (slabs == kTogether) {
        ResampleLines<kTogether>(matrix, first, last, lines.size, from, to);
      } else {
        for (int64_t line = 0; line < slabs; ++line) {
          ResampleLines<1>(matrix, first, last, lines.size, from + line * lines.size,
                           to + line * rows);
        }
      }
    }
  };
  workers.ForRanges(DivideRoundingUp(lines.outer, group) * rows,
                    DivideRoundingUp(kPartElements, row_cost), resample);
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
