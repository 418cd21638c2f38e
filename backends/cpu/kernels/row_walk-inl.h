// Walks over a float32 row of any length, a vector at a time. A body is written once, as a generic
// lambda of a "piece", and is compiled for whole vectors and for the row's tail.

#if defined(FLATGRAD_ROW_WALK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_ROW_WALK_INL_H_
#undef FLATGRAD_ROW_WALK_INL_H_
#else
#define FLATGRAD_ROW_WALK_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/lanes-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

using RowTag = hn::ScalableTag<float>;
using RowVector = hn::Vec<RowTag>;

HWY_INLINE RowVector Splat(float value) { return hn::Set(RowTag(), value); }

struct WholePiece {
  static constexpr bool kIsTail = false;
  int64_t at;

  HWY_INLINE RowVector Load(const float* row) const { return hn::LoadU(RowTag(), row + at); }
  HWY_INLINE RowVector LoadOr(float /*fill*/, const float* row) const { return Load(row); }
  HWY_INLINE void Store(RowVector v, float* row) const { hn::StoreU(v, RowTag(), row + at); }
  HWY_INLINE RowVector Keep(RowVector v) const { return v; }
};

// Lanes past the end load as zero, and Keep makes them so.
struct TailPiece {
  static constexpr bool kIsTail = true;
  int64_t at;
  int64_t count;

  HWY_INLINE RowVector Load(const float* row) const {
    return LoadPartial(RowTag(), row + at, count);
  }
  HWY_INLINE RowVector LoadOr(float fill, const float* row) const {
    return LoadPartialOr(Splat(fill), RowTag(), row + at, count);
  }
  HWY_INLINE void Store(RowVector v, float* row) const {
    StorePartial(v, RowTag(), row + at, count);
  }
  HWY_INLINE RowVector Keep(RowVector v) const {
    return hn::IfThenElseZero(hn::FirstN(RowTag(), count), v);
  }
};

template <typename Body>
HWY_INLINE void ForEachPiece(int64_t columns, const Body& body) {
  constexpr int64_t kLanes = kLanesOf<float>;
  int64_t at = 0;
  for (; at + kLanes <= columns; at += kLanes) body(WholePiece{at});
  if (kLanes > 1 && at < columns) body(TailPiece{at, columns - at});
}

struct TermPair {
  RowVector first;
  RowVector second;
};

struct SumPair {
  double first = 0;
  double second = 0;
};

// Sums the TermPair that `terms` gives for each piece, ignoring lanes past the end. A lane adds up
// at most 64 terms in float32, so a long row stays accurate.
template <typename Terms>
HWY_INLINE SumPair SumPairs(int64_t columns, const Terms& terms) {
  constexpr int64_t kLanes = kLanesOf<float>;
  constexpr int64_t kSpan = 128 * kLanes;
  const RowTag d;
  const auto add = [&](TermPair& total, auto piece) HWY_ATTR {
    const TermPair pair = terms(piece);
    total = {hn::Add(total.first, piece.Keep(pair.first)),
             hn::Add(total.second, piece.Keep(pair.second))};
  };
  SumPair sums;
  for (int64_t at = 0; at < columns;) {
    const int64_t end = std::min(columns, at + kSpan);
    TermPair even = {hn::Zero(d), hn::Zero(d)};
    TermPair odd = even;
    for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
      add(even, WholePiece{at});
      add(odd, WholePiece{at + kLanes});
    }
    if (at + kLanes <= end) {
      add(even, WholePiece{at});
      at += kLanes;
    }
    if (kLanes > 1 && at < end) add(odd, TailPiece{at, end - at});
    at = end;
    sums.first += hn::GetLane(hn::SumOfLanes(d, hn::Add(even.first, odd.first)));
    sums.second += hn::GetLane(hn::SumOfLanes(d, hn::Add(even.second, odd.second)));
  }
  return sums;
}

// The same for one vector of terms.
template <typename Terms>
HWY_INLINE double SumPieces(int64_t columns, const Terms& terms) {
  const auto pair = [&](auto piece) HWY_ATTR { return TermPair{terms(piece), hn::Zero(RowTag())}; };
  return SumPairs(columns, pair).first;
}

// Short rows are taken in batches, each pass over all of a batch's rows in turn, so that the long
// latency of one row's reduction overlaps the next row's. A batch stays in the L1 cache.
inline constexpr int64_t kMaxBatchRows = 16;
inline int64_t BatchRows(int64_t columns) {
  return std::clamp<int64_t>(2048 / columns, 1, kMaxBatchRows);
}

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
