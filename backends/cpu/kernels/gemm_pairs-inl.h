// Rounds the operands of a product to pairs of bfloat16 along the depth (narrow_dots-inl.h). The
// last pair of an odd depth ends in zero.

#if defined(FLATGRAD_GEMM_PAIRS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_GEMM_PAIRS_INL_H_
#undef FLATGRAD_GEMM_PAIRS_INL_H_
#else
#define FLATGRAD_GEMM_PAIRS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/kernels/gemm_pack-inl.h"
#include "backends/cpu/kernels/narrow_dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

// Out of line, or each row of a dense operand would pay for setting up its addresses.
template <class D>
HWY_NOINLINE hn::Vec<D> LoadApart(D d, const float* from, int64_t step, int64_t count) {
  HWY_ALIGN float lanes[kLanesOf<float>] = {};
  for (int64_t i = 0; i < std::min(count, kLanesOf<float>); ++i) lanes[i] = from[i * step];
  return hn::Load(d, lanes);
}

// `count` elements that lie `step` apart, from none to a vector's worth, and then zeros.
template <class D>
HWY_INLINE hn::Vec<D> LoadSpaced(D d, const float* from, int64_t step, int64_t count) {
  if (step == 1) {
    if (count >= kLanesOf<float>) return hn::LoadU(d, from);
    return LoadPartial(d, from, std::max<int64_t>(count, 0));
  }
  return LoadApart(d, from, step, count);
}

// Row i of x [rows, depth] goes to `to + i * step`, in whole vectors. Meanwhile it fetches the
// memory that lies `ahead` elements further on.
template <class D = hn::ScalableTag<float>>
void RoundAlongRows(const Matrix<float>& x, int64_t rows, int64_t depth, float* to, int64_t step,
                    int64_t ahead = 0) {
  constexpr int64_t kLanes = kLanesOf<float>;
  const D d;
  const auto [row_step, depth_step] = x.steps;
  const float* from = x.data;
  for (int64_t row = 0; row < rows; ++row, from += row_step, to += step) {
    for (int64_t k = 0; k < depth; k += 2 * kLanes) {
      __builtin_prefetch(from + ahead + k);
      __builtin_prefetch(from + ahead + k + kLanes);
      const auto lower = LoadSpaced(d, from + k * depth_step, depth_step, depth - k);
      const auto upper =
          LoadSpaced(d, from + (k + kLanes) * depth_step, depth_step, depth - k - kLanes);
      hn::StoreU(PairAlong(lower, upper), d, to + k / 2);
    }
  }
}

// Rows 2i and 2i + 1 of x [depth, columns], whose columns are adjacent, go to `to + i * step`, in
// whole vectors.
template <class D = hn::ScalableTag<float>>
HWY_INLINE void RoundAcrossRows(const Matrix<float>& x, int64_t depth, int64_t columns, float* to,
                                int64_t step) {
  constexpr int64_t kRowsAhead = 16;  // Each may be on another page, where no hardware prefetches.
  const D d;
  const int64_t row_step = x.steps.row;
  const float* from = x.data;
  for (int64_t k = 0; k < depth; k += 2, from += 2 * row_step, to += step) {
    for (int64_t j = 0; j < columns; j += kLanesOf<float>) {
      __builtin_prefetch(from + kRowsAhead * row_step + j);
      __builtin_prefetch(from + (kRowsAhead + 1) * row_step + j);
      const auto second = LoadSpaced(d, from + row_step + j, 1, k + 1 < depth ? columns - j : 0);
      hn::StoreU(PairAcross(LoadSpaced(d, from + j, 1, columns - j), second), d, to + j);
    }
  }
}

template <class D = hn::ScalableTag<float>>
Matrix<float> RoundLeft(const Matrix<float>& a, int64_t rows, int64_t depth, float* room) {
  if (a.steps.row == 1 && a.steps.column != 1) {
    const int64_t step = RoundUp(rows, kLanesOf<float>);
    RoundAcrossRows<D>(a.Transposed(), depth, rows, room, step);
    return {room, {1, step}};
  }
  const int64_t step = RoundUp(PairsIn(depth), kLanesOf<float>);
  RoundAlongRows<D>(a, rows, depth, room, step);
  return {room, {step, 1}};
}

// One panel of a matrix whose columns lie apart: a few columns at a time are rounded, and then
// transposed as floats are.
template <class D>
void RoundAnyPanel(const Matrix<float>& b, int64_t depth, int64_t columns, int64_t width,
                   float* packed) {
  constexpr int64_t kPairs = 64;
  constexpr int64_t kColumnsAhead = 12;  // Gains a fifth at 128 rows, for weights from memory.
  HWY_ALIGN float pairs[kPanelColumns<float> * kPairs];
  for (int64_t k = 0; k < depth; k += 2 * kPairs) {
    const int64_t count = std::min(2 * kPairs, depth - k);
    RoundAlongRows<D>(b.From(k, 0).Transposed(), columns, count, pairs, kPairs,
                      kColumnsAhead * b.steps.column);
    PackAnyPanel<float>({pairs, {1, kPairs}}, PairsIn(count), columns, width,
                        packed + k / 2 * width);
  }
}

template <class D = hn::ScalableTag<float>>
Panels<float> RoundRight(const Matrix<float>& b, int64_t depth, int64_t columns, float* packed) {
  constexpr int64_t kColumns = kPanelColumns<float>;
  constexpr int64_t kRowsAtOnce = 8;  // So that reads run along the rows.
  const int64_t pairs = PairsIn(depth);
  const int64_t whole = columns / kColumns * kColumns;
  const int64_t edge_width = RoundUp(columns - whole, kLanesOf<float>);
  float* edge = packed + whole * pairs;
  if (b.steps.column == 1) {
    for (int64_t k = 0; k < depth; k += kRowsAtOnce) {
      for (int64_t j = 0; j < whole; j += kColumns) {
        RoundAcrossRows<D>(b.From(k, j), std::min(kRowsAtOnce, depth - k), kColumns,
                           packed + j * pairs + k / 2 * kColumns, kColumns);
      }
    }
    RoundAcrossRows<D>(b.From(0, whole), depth, columns - whole, edge, edge_width);
  } else {
    for (int64_t j = 0; j < whole; j += kColumns) {
      RoundAnyPanel<D>(b.From(0, j), depth, kColumns, kColumns, packed + j * pairs);
    }
    if (edge_width > 0)
      RoundAnyPanel<D>(b.From(0, whole), depth, columns - whole, edge_width, edge);
  }
  return {packed, kColumns, pairs * kColumns, edge, edge_width};
}

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
