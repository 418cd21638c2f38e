// The lane-wise product of indexed_product.h.
#include <algorithm>

#include "backends/cpu/kernels/indexed_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/lanewise_product.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// Enough sums to fill both pipes, and just the taps of a 3x3 window.
constexpr int kRows = 9;

// One vector of columns, for `count` rows. The spare rows repeat the last one.
template <bool kPartial, typename T>
HWY_INLINE void MultiplyVector(const IndexedProduct<T>& product, int64_t b_step,
                               const T* const* rows, T* const* targets, int64_t count,
                               int64_t column) {
  const hn::ScalableTag<T> d;
  const int64_t lanes = kPartial ? product.columns - column : kLanesOf<T>;
  const auto load = [&](const T* from) HWY_ATTR {
    return kPartial ? LoadPartial(d, from, lanes) : hn::LoadU(d, from);
  };
  hn::Vec<decltype(d)> sums[kRows];
#pragma GCC unroll 9
  for (auto& sum : sums) sum = hn::Zero(d);
  const T* b = product.b + column;
  const int64_t* end = product.a_depths + product.depth;
  for (const int64_t* depth = product.a_depths; depth != end; ++depth, b += b_step) {
    const int64_t offset = *depth + column;
    const auto right = load(b);
#pragma GCC unroll 9
    for (int r = 0; r < kRows; ++r)
      sums[r] = hn::MulAdd(hn::LoadU(d, rows[r] + offset), right, sums[r]);
  }
#pragma GCC unroll 9
  for (int r = 0; r < kRows; ++r) {
    if (r >= count) break;
    T* to = targets[r] + column;
    StorePartial(product.accumulate ? hn::Add(sums[r], load(to)) : sums[r], d, to, lanes);
  }
}

template <typename T>
void Multiply(const IndexedProduct<T>& shared, int64_t b_step) {
  const IndexedProduct<T> product = shared;  // No store can change a copy.
  for (int64_t first = 0; first < product.rows; first += kRows) {
    const int64_t count = std::min<int64_t>(kRows, product.rows - first);
    const T* rows[kRows];
    T* targets[kRows];
#pragma GCC unroll 9
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = first + std::min<int64_t>(r, count - 1);
      rows[r] = product.a + product.a_rows[row];
      targets[r] = product.c + product.c_rows[row];
    }
    int64_t column = 0;
    for (; column + kLanesOf<T> <= product.columns; column += kLanesOf<T>) {
      MultiplyVector<false>(product, b_step, rows, targets, count, column);
    }
    if (column < product.columns)
      MultiplyVector<true>(product, b_step, rows, targets, count, column);
  }
}

LanewiseProductLoop<float> FloatLanewiseProduct() { return Multiply<float>; }
LanewiseProductLoop<double> DoubleLanewiseProduct() { return Multiply<double>; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(FloatLanewiseProduct);
HWY_EXPORT(DoubleLanewiseProduct);

template <>
LanewiseProductLoop<float> FindLanewiseProduct() {
  return HWY_DYNAMIC_DISPATCH(FloatLanewiseProduct)();
}

template <>
LanewiseProductLoop<double> FindLanewiseProduct() {
  return HWY_DYNAMIC_DISPATCH(DoubleLanewiseProduct)();
}

}  // namespace flatgrad::kernels
#endif
