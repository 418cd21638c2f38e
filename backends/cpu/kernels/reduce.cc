#include "backends/cpu/kernels/reduce.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/element_tables.h"
#include "base/refusal.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/reduce.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/lanes-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using enum ReduceOp;

// How many terms one float32 lane sums before they move to a float64 accumulator.
constexpr int64_t kMaxTermsPerLane = 64;

using Wide = hn::ScalableTag<double>;
constexpr int64_t kWideSpan = 4 * kLanesOf<double>;

HWY_INLINE hn::Vec<Wide> LoadWidely(const float* from, int vector) {
  const hn::Rebind<float, Wide> narrow;
  return hn::PromoteTo(Wide(), hn::LoadU(narrow, from + vector * kLanesOf<double>));
}

// For whole spans. Four float32 cannot leave the range of float64, and the lanes are kept so small
// that their product cannot either. A span that would break that goes term by term.
double MultiplyWidely(double total, const float* from, int64_t count) {
  const Wide d;
  auto lanes = hn::Set(d, 1.0);
  const auto settle = [&](const double* each) {
    total *= std::accumulate(each, each + kLanesOf<double>, 1.0, std::multiplies());
  };
  HWY_ALIGN double stored[kLanesOf<double>];
  for (const float* end = from + count; from < end; from += kWideSpan) {
    const auto next = hn::Mul(lanes, hn::Mul(hn::Mul(LoadWidely(from, 0), LoadWidely(from, 1)),
                                             hn::Mul(LoadWidely(from, 2), LoadWidely(from, 3))));
    const auto size = hn::Abs(next);
    const auto not_tiny = hn::Or(hn::Gt(size, hn::Set(d, 0x1p-120)), hn::Eq(size, hn::Zero(d)));
    if (HWY_LIKELY(hn::AllTrue(d, hn::And(not_tiny, hn::Lt(size, hn::Set(d, 0x1p120)))))) {
      lanes = next;
      continue;
    }
    hn::Store(lanes, d, stored);
    settle(stored);
    lanes = hn::Set(d, 1.0);
    total = std::accumulate(from, from + kWideSpan, total, std::multiplies());
  }
  hn::Store(lanes, d, stored);
  settle(stored);
  return total;
}

template <ReduceOp kOp, typename T>
struct Reduction {
  static constexpr bool kFloats = std::is_floating_point_v<T>;
  // A float32 product could overflow on the way to a result that fits.
  static constexpr bool kVectors = kFloats && kOp != kProduct;
  static constexpr int64_t kLanes = kLanesOf<T>;
  using Accumulator = std::conditional_t<kFloats, double, T>;
  using D = hn::ScalableTag<T>;
  using V = hn::Vec<D>;

  static constexpr T Identity() {
    using Limits = std::numeric_limits<T>;
    if (kOp == kSum || kOp == kProduct) return kOp == kSum ? 0 : 1;
    if constexpr (kFloats) return kOp == kMaximum ? -Limits::infinity() : Limits::infinity();
    return kOp == kMaximum ? Limits::min() : Limits::max();
  }

  static HWY_INLINE Accumulator Fold(Accumulator a, Accumulator b) {
    if constexpr (kOp == kSum) return a + b;
    if constexpr (kOp == kProduct) return a * b;
    return ((kOp == kMaximum ? b > a : b < a) | (b != b)) ? b : a;
  }

  static HWY_INLINE V FoldVectors(V a, V b) {
    if constexpr (kOp == kSum) return hn::Add(a, b);
    return kOp == kMaximum ? MaxOrNaN(a, b) : MinOrNaN(a, b);
  }

  static HWY_INLINE T FoldLanes(V v) {
    const D d;
    if constexpr (kOp == kSum) return hn::GetLane(hn::SumOfLanes(d, v));
    if (!hn::AllFalse(d, hn::IsNaN(v))) return std::numeric_limits<T>::quiet_NaN();
    return hn::GetLane(kOp == kMaximum ? hn::MaxOfLanes(d, v) : hn::MinOfLanes(d, v));
  }

  // Folds a row into one vector, in four chains to hide the latency of a fold.
  static HWY_INLINE V FoldSpan(const T* from, int64_t count) {
    const D d;
    const V identity = hn::Set(d, Identity());
    V total = identity;
    int64_t i = 0;
    if (count >= 4 * kLanes) {
      // An extreme first ignores NaN, which takes a third of the ops. A sum tells if there may be
      // one.
      V chains[4];
      V sum = hn::Zero(d);
      for (int k = 0; k < 4; ++k) chains[k] = identity;
      for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
        V next[4];
        for (int k = 0; k < 4; ++k) {
          next[k] = hn::LoadU(d, from + i + k * kLanes);
          chains[k] = kOp == kSum       ? hn::Add(chains[k], next[k])
                      : kOp == kMaximum ? hn::Max(chains[k], next[k])
                                        : hn::Min(chains[k], next[k]);
        }
        sum = hn::Add(sum, hn::Add(hn::Add(next[0], next[1]), hn::Add(next[2], next[3])));
      }
      if (kOp == kSum || hn::AllFalse(d, hn::IsNaN(sum))) {
        total = FoldVectors(FoldVectors(chains[0], chains[1]), FoldVectors(chains[2], chains[3]));
      } else {
        i = 0;
      }
    }
    for (; i + kLanes <= count; i += kLanes) total = FoldVectors(total, hn::LoadU(d, from + i));
    if (i < count) total = FoldVectors(total, LoadPartialOr(identity, d, from + i, count - i));
    return total;
  }

  static HWY_INLINE Accumulator FoldRow(Accumulator total, const T* from, int64_t count) {
    if constexpr (kVectors) {
      constexpr int64_t kSpan = 4 * kLanes * kMaxTermsPerLane;
      for (int64_t i = 0; i < count; i += kSpan) {
        total = Fold(total, FoldLanes(FoldSpan(from + i, std::min(kSpan, count - i))));
      }
    } else {
      int64_t i = 0;
      if constexpr (std::is_same_v<T, float>) {
        i = count / kWideSpan * kWideSpan;
        total = MultiplyWidely(total, from, i);
      }
      for (; i < count; ++i) total = Fold(total, from[i]);
    }
    return total;
  }

  static void Start(std::byte* accumulators, int64_t count) {
    std::fill_n(reinterpret_cast<Accumulator*>(accumulators), count, Accumulator{Identity()});
  }

  static void FoldRows(std::byte* accumulators, int64_t step, const Tile& tile, int64_t rows,
                       int64_t columns) {
    auto* totals = reinterpret_cast<Accumulator*>(accumulators);
    if (step == 0 && tile.row_bytes == columns * int64_t{sizeof(T)})
      columns *= std::exchange(rows, 1);
    if constexpr (kVectors) {
      if (step == 0 && rows <= kMaxTermsPerLane && columns <= 4 * kLanes * kMaxTermsPerLane) {
        V total = hn::Set(D(), Identity());
        for (int64_t row = 0; row < rows; ++row) {
          total = FoldVectors(total, FoldSpan(RowOf<const T>(tile, row), columns));
        }
        *totals = Fold(*totals, FoldLanes(total));
        return;
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      totals[row * step] = FoldRow(totals[row * step], RowOf<const T>(tile, row), columns);
    }
  }

  static HWY_INLINE void FoldEach(Accumulator* HWY_RESTRICT totals, int64_t step,
                                  const T* HWY_RESTRICT from, int64_t count) {
    if (step == 1) {
      for (int64_t i = 0; i < count; ++i) totals[i] = Fold(totals[i], from[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) totals[i * step] = Fold(totals[i * step], from[i]);
    }
  }

  // Folds kCount vectors of columns down the rows.
  template <int kCount>
  static HWY_INLINE void FoldStrip(Accumulator* totals, int64_t step, Tile tile, int64_t rows,
                                   int64_t column) {
    const D d;
    V strip[kCount];
    for (int k = 0; k < kCount; ++k) {
      strip[k] = hn::LoadU(d, RowOf<const T>(tile, 0) + column + k * kLanes);
    }
    for (int64_t row = 1; row < rows; ++row) {
      const T* from = RowOf<const T>(tile, row) + column;
      for (int k = 0; k < kCount; ++k) {
        strip[k] = FoldVectors(strip[k], hn::LoadU(d, from + k * kLanes));
      }
    }
    HWY_ALIGN T lanes[kCount * kLanes];
    for (int k = 0; k < kCount; ++k) hn::Store(strip[k], d, lanes + k * kLanes);
    FoldEach(totals + column * step, step, lanes, kCount * kLanes);
  }

  static HWY_INLINE void FoldBand(Accumulator* totals, int64_t step, Tile tile, int64_t rows,
                                  int64_t columns) {
    const D d;
    int64_t i = 0;
    for (; i + 4 * kLanes <= columns; i += 4 * kLanes) FoldStrip<4>(totals, step, tile, rows, i);
    for (; i + kLanes <= columns; i += kLanes) FoldStrip<1>(totals, step, tile, rows, i);
    if (i == columns) return;
    V tail = hn::Set(d, Identity());
    for (int64_t row = 0; row < rows; ++row) {
      tail = FoldVectors(tail, LoadPartial(d, RowOf<const T>(tile, row) + i, columns - i));
    }
    HWY_ALIGN T lanes[kLanes];
    hn::Store(tail, d, lanes);
    FoldEach(totals + i * step, step, lanes, columns - i);
  }

  static void FoldColumns(std::byte* accumulators, int64_t step, const Tile& tile, int64_t rows,
                          int64_t columns) {
    auto* totals = reinterpret_cast<Accumulator*>(accumulators);
    if constexpr (kVectors) {
      for (int64_t row = 0; row < rows; row += kMaxTermsPerLane) {
        FoldBand(totals, step, {RowOf<std::byte>(tile, row), tile.row_bytes},
                 std::min(kMaxTermsPerLane, rows - row), columns);
      }
    } else {
      for (int64_t row = 0; row < rows; ++row) {
        FoldEach(totals, step, RowOf<const T>(tile, row), columns);
      }
    }
  }

  static void Finish(std::byte* out, const std::byte* accumulators, int64_t count, int64_t parts,
                     int64_t part_step) {
    constexpr int64_t kChunk = 64;
    const auto* all = reinterpret_cast<const Accumulator*>(accumulators);
    for (int64_t first = 0; first < count; first += kChunk) {
      const int64_t size = std::min(kChunk, count - first);
      Accumulator totals[kChunk];
      for (int64_t i = 0; i < size; ++i) totals[i] = parts > 0 ? all[first + i] : Identity();
      for (int64_t part = 1; part < parts; ++part) {
        const Accumulator* from = all + part * part_step + first;
        for (int64_t i = 0; i < size; ++i) totals[i] = Fold(totals[i], from[i]);
      }
      T* to = reinterpret_cast<T*>(out) + first;
      for (int64_t i = 0; i < size; ++i) to[i] = static_cast<T>(totals[i]);
    }
  }

  static ReduceLoops Loops() { return {Start, FoldRows, FoldColumns, Finish}; }
};

void SquareRows(std::byte* accumulators, int64_t step, const Tile& tile, int64_t rows,
                int64_t columns) {
  const Wide d;
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = RowOf<const float>(tile, row);
    hn::Vec<Wide> chains[] = {hn::Zero(d), hn::Zero(d), hn::Zero(d), hn::Zero(d)};
    int64_t i = 0;
    for (; i + kWideSpan <= columns; i += kWideSpan) {
      for (int k = 0; k < 4; ++k)
        chains[k] = hn::MulAdd(LoadWidely(from + i, k), LoadWidely(from + i, k), chains[k]);
    }
    double total = hn::GetLane(
        hn::SumOfLanes(d, hn::Add(hn::Add(chains[0], chains[1]), hn::Add(chains[2], chains[3]))));
    for (; i < columns; ++i) total += double{from[i]} * from[i];
    reinterpret_cast<double*>(accumulators)[row * step] += total;
  }
}

void SquareColumns(std::byte* accumulators, int64_t step, const Tile& tile, int64_t rows,
                   int64_t columns) {
  auto* totals = reinterpret_cast<double*>(accumulators);
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = RowOf<const float>(tile, row);
    for (int64_t i = 0; i < columns; ++i) totals[i * step] += double{from[i]} * from[i];
  }
}

ReduceLoops SquareLoops() {
  using Sum = Reduction<kSum, double>;
  return {Sum::Start, SquareRows, SquareColumns, Sum::Finish};
}

template <ReduceOp kOp>
ReduceLoops LoopsOfOp(DType dtype) {
  if (dtype == kFloat32) return Reduction<kOp, float>::Loops();
  if (dtype == kFloat64) return Reduction<kOp, double>::Loops();
  FLATGRAD_CHECK(dtype == kInt64 || dtype == kUInt64);
  // Signed sums and products wrap, so they are the unsigned ones.
  if constexpr (kOp == kMaximum || kOp == kMinimum) {
    if (dtype == kInt64) return Reduction<kOp, int64_t>::Loops();
  }
  return Reduction<kOp, uint64_t>::Loops();
}

ReduceLoops LoopsOf(ReduceOp op, DType dtype) {
  if (op == kSum) return LoopsOfOp<kSum>(dtype);
  if (op == kProduct) return LoopsOfOp<kProduct>(dtype);
  return op == kMaximum ? LoopsOfOp<kMaximum>(dtype) : LoopsOfOp<kMinimum>(dtype);
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(LoopsOf);
HWY_EXPORT(SquareLoops);

ReduceLoops FindSquareLoops() { return HWY_DYNAMIC_DISPATCH(SquareLoops)(); }

ReduceLoops FindReduceLoops(ReduceOp op, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(LoopsOf)(op, dtype);
}

}  // namespace flatgrad::kernels
#endif
