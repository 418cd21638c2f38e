// Loops along the middle axis of a dense [outer, size, inner] array.
//
// Each line is worked out by one thread, in one order, so results do not depend on the number of
// threads. Nothing is allocated. The dtype is float32, float64, int64 or uint64 unless noted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/workers.h"
#include "graph/dtype.h"

namespace flatgrad::kernels {

struct Lines {
  DType dtype;
  int64_t outer;
  int64_t size;
  int64_t inner;
};

enum class ScanOp : uint8_t {
  kSum,      // y[i] = y[i - 1] + x[i].
  kProduct,  // y[i] = y[i - 1] * x[i].
  kAffine,   // y[i] = y[i - 1] * factors[i] + x[i].
};

// Starts from y[0] = x[0], or from the other end if `reverse`. Floats run in float64, so the error
// does not grow along the line, and integers wrap.
void Scan(const Lines& lines, ScanOp op, bool reverse, const std::byte* x, const std::byte* factors,
          std::byte* y, const Workers& workers);

// Writes [outer, count, inner] positions: those of the largest or smallest elements, in order. Of
// equal elements the earlier comes first, and NaN is the largest. 0 < count <= size.
void Rank(const Lines& lines, int64_t count, bool largest, const std::byte* x, int64_t* positions,
          const Workers& workers);
int64_t RankScratchBytes(const Lines& lines, int64_t count);  // For each thread.

// Row r holds the entries from starts[r] up to starts[r + 1].
struct SparseMatrix {
  std::vector<int64_t> starts = {0};
  std::vector<int64_t> columns;
  std::vector<double> weights;

  int64_t rows() const { return static_cast<int64_t>(starts.size()) - 1; }
};

// Multiplies each line by `matrix`, giving [outer, matrix.rows(), inner]. Floats only.
void Resample(const Lines& lines, const SparseMatrix& matrix, const std::byte* x, std::byte* y,
              const Workers& workers);

}  // namespace flatgrad::kernels
