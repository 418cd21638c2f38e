#include "backends/cpu/kernels/scan.h"

#include <algorithm>
#include <type_traits>

#include "base/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/scan.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

// The loops are plain, and the compiler gives them each target's vectors.
HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// This many elements take some microseconds to scan, against about one for a split.
constexpr int64_t kPartElements = int64_t{1} << 14;
constexpr int64_t kScanColumns = 1024;  // Their sums stay in the L1 cache. Threads lose on fewer.

// Scans `columns` adjacent lines. `step` leads from one element of a line to the next.
template <ScanOp kOp, typename T>
void ScanColumns(const T* x, const T* factors, T* __restrict y, int64_t size, int64_t step,
                 int64_t columns) {
  using Wide = std::conditional_t<std::is_floating_point_v<T>, double, T>;
  const auto next = [&](Wide before, int64_t at) -> Wide {
    if constexpr (kOp == ScanOp::kSum) return before + x[at];
    if constexpr (kOp == ScanOp::kProduct) return before * x[at];
    return before * factors[at] + x[at];
  };
  if (columns == 1) {
    Wide running = y[0] = x[0];
    for (int64_t i = 1; i < size; ++i) {
      running = next(running, i * step);
      y[i * step] = static_cast<T>(running);
    }
    return;
  }
  Wide running[kScanColumns];
  for (int64_t column = 0; column < columns; ++column) running[column] = y[column] = x[column];
  for (int64_t i = 1; i < size; ++i) {
    for (int64_t column = 0; column < columns; ++column) {
      running[column] = next(running[column], i * step + column);
      y[i * step + column] = static_cast<T>(running[column]);
    }
  }
}

template <typename T>
void ScanAs(const Lines& lines, ScanOp op, bool reverse, const std::byte* x,
            const std::byte* factors, std::byte* y, const Workers& workers) {
  const auto scan = op == ScanOp::kSum       ? &ScanColumns<ScanOp::kSum, T>
                    : op == ScanOp::kProduct ? &ScanColumns<ScanOp::kProduct, T>
                                             : &ScanColumns<ScanOp::kAffine, T>;
  const int64_t blocks = DivideRoundingUp(lines.inner, kScanColumns);
  const int64_t grain =
      DivideRoundingUp(kPartElements, lines.size * std::min(lines.inner, kScanColumns));
  workers.ForRanges(lines.outer * blocks, grain, [&](int64_t begin, int64_t end, std::byte*) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t column = part % blocks * kScanColumns;
      const int64_t row = part / blocks * lines.size + (reverse ? lines.size - 1 : 0);
      const int64_t first = row * lines.inner + column;
      scan(reinterpret_cast<const T*>(x) + first,
           reinterpret_cast<const T*>(op == ScanOp::kAffine ? factors : x) + first,
           reinterpret_cast<T*>(y) + first, lines.size, reverse ? -lines.inner : lines.inner,
           std::min(kScanColumns, lines.inner - column));
    }
  });
}

void ScanLines(const Lines& lines, ScanOp op, bool reverse, const std::byte* x,
               const std::byte* factors, std::byte* y, const Workers& workers) {
  const auto scan = lines.dtype == kFloat32   ? &ScanAs<float>
                    : lines.dtype == kFloat64 ? &ScanAs<double>
                                              : &ScanAs<uint64_t>;
  scan(lines, op, reverse, x, factors, y, workers);
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(ScanLines);

void Scan(const Lines& lines, ScanOp op, bool reverse, const std::byte* x, const std::byte* factors,
          std::byte* y, const Workers& workers) {
  HWY_DYNAMIC_DISPATCH(ScanLines)(lines, op, reverse, x, factors, y, workers);
}

}  // namespace flatgrad::kernels
#endif
