#include "backends/cpu/kernels/indexed_product.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/indexed_product.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/gemm_pack-inl.h"
#include "backends/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// Stores the first `count` lanes, in ever narrower vectors. Adding +0 makes a sum that underflowed
// to -0 the same as it is where zeros are skipped (chunk_loops.h).
template <class D, typename T = hn::TFromD<D>>
HWY_INLINE void StoreLanes(D d, hn::Vec<D> sum, T* to, int64_t count, bool accumulate) {
  constexpr int64_t kLanes = hn::MaxLanes(D());
  if (count == kLanes) {
    return hn::StoreU(hn::Add(sum, accumulate ? hn::LoadU(d, to) : hn::Zero(d)), d, to);
  }
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kLanes > 1) {
    const hn::Half<D> half;
    auto rest = hn::LowerHalf(half, sum);
    if (count > kLanes / 2) {
      StoreLanes(half, rest, to, kLanes / 2, accumulate);
      rest = hn::UpperHalf(half, sum);
      to += kLanes / 2;
      count -= kLanes / 2;
    }
    StoreLanes(half, rest, to, count, accumulate);
  }
#endif
}

// Rows [first, first + count) of the product. A tile with rows to spare repeats the last one.
template <typename T, bool kPairs, int kRows, int kVectors>
HWY_INLINE void MultiplyTile(const IndexedProduct<T>& product, int64_t first, int64_t count) {
  const hn::ScalableTag<T> d;
  constexpr int kLanes = kLanesOf<T>;
  const T* rows[kRows];
  FLATGRAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    rows[r] = product.a + product.a_rows[first + std::min<int64_t>(r, count - 1)];
  }
  RegisterTile<T, kRows, kVectors> tile;
  const T* b = product.b;
  const int64_t b_step = product.b_step == 0 ? kVectors * kLanes : product.b_step;
  const int64_t* end = product.a_depths + product.depth;
#pragma GCC unroll 2
  for (const int64_t* depth = product.a_depths; depth != end; ++depth, b += b_step) {
    const int64_t offset = *depth;
    hn::Vec<decltype(d)> right[kVectors];
    FLATGRAD_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = hn::LoadU(d, b + v * kLanes);
    FLATGRAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto left = hn::Set(d, rows[r][offset]);
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        tile.sums[r][v] = AddProducts<kPairs>(left, right[v], tile.sums[r][v]);
      }
    }
  }
  const int64_t last_lanes = product.columns - (kVectors - 1) * kLanes;
  const bool accumulate = product.accumulate;
  T* c = product.c;
  const int64_t* c_rows = product.c_rows + first;
  FLATGRAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (r >= count) break;
    T* to = c + c_rows[r];
    FLATGRAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      StoreLanes(d, tile.sums[r][v], to + v * kLanes, v + 1 < kVectors ? kLanes : last_lanes,
                 accumulate);
    }
  }
}

template <typename T, bool kPairs, int kVectors>
HWY_NOINLINE void MultiplyPanel(const IndexedProduct<T>& product) {
  // Two pipes with a latency of four cycles need eight sums in flight.
  constexpr int kRows = kVectors == 1 ? 8 : kTileRows;
  constexpr int kFewRows = 4;
  for (int64_t row = 0; row < product.rows;) {
    if (product.fetching != nullptr) product.fetching->Step(kRows);
    const int64_t left = product.rows - row;
    if (left <= kFewRows || (left > kRows && left <= 2 * kFewRows)) {
      MultiplyTile<T, kPairs, kFewRows, kVectors>(product, row, std::min<int64_t>(left, kFewRows));
      row += kFewRows;
    } else {
      MultiplyTile<T, kPairs, kRows, kVectors>(product, row, std::min<int64_t>(left, kRows));
      row += kRows;
    }
  }
}

template <typename T, bool kPairs = false, int kVectors = kTileVectors>
void Multiply(const IndexedProduct<T>& product) {
  if constexpr (kVectors > 1) {
    if (product.columns <= (kVectors - 1) * kLanesOf<T>)
      return Multiply<T, kPairs, kVectors - 1>(product);
  }
  MultiplyPanel<T, kPairs, kVectors>(product);
}

PerFloat<IndexedLoops> Loops() { return {{Multiply<float>}, {Multiply<double>}}; }
IndexedLoops<float> PairLoops() { return {Multiply<float, kHasPairs>}; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(Loops);
HWY_EXPORT(PairLoops);

PerFloat<IndexedLoops> FindIndexedLoops() { return HWY_DYNAMIC_DISPATCH(Loops)(); }
IndexedLoops<float> FindIndexedPairLoops() { return HWY_DYNAMIC_DISPATCH(PairLoops)(); }

}  // namespace flatgrad::kernels
#endif
