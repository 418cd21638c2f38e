#include "backends/cpu/kernels/planar_loops.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/planar_loops.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

template <typename T, int kFilters, int kVectors>
HWY_INLINE void FilterTile(const PlanarProduct<T>& product, int64_t pixel, const T* w, T* y) {
  const hn::ScalableTag<T> d;
  const T* x = product.x + pixel;
  const int64_t terms = product.terms;
  RegisterTile<T, kFilters, kVectors> tile;
  for (int64_t k = 0; k < terms; ++k) {
    const T* from = x + product.offsets[k];
    hn::Vec<decltype(d)> pixels[kVectors];
    FLATGRAD_UNROLL
    for (int v = 0; v < kVectors; ++v) pixels[v] = hn::LoadU(d, from + v * kLanesOf<T>);
    FLATGRAD_UNROLL
    for (int f = 0; f < kFilters; ++f) {
      const auto weight = hn::Set(d, w[f * terms + k]);
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        tile.sums[f][v] = hn::MulAdd(weight, pixels[v], tile.sums[f][v]);
    }
  }
  tile.Store(y + pixel, product.y_step);
}

template <typename T, int kFilters>
HWY_NOINLINE void FilterPlanes(const PlanarProduct<T>& product, const T* w, T* y) {
  constexpr int kVectors = std::max(kTileVectors, kFilters == 3 ? 3 : 8 / kFilters);
  constexpr int64_t kPixels = kVectors * kLanesOf<T>;
  int64_t pixel = 0;
  for (; pixel + kPixels <= product.pixels; pixel += kPixels) {
    FilterTile<T, kFilters, kVectors>(product, pixel, w, y);
  }
  for (; pixel < product.pixels; pixel += kLanesOf<T>)
    FilterTile<T, kFilters, 1>(product, pixel, w, y);
}

template <typename T>
void Filter(const PlanarProduct<T>& product, const T* w, T* y) {
  static constexpr decltype(&Filter<T>) kLoops[kTileRows] = {
      FilterPlanes<T, 1>, FilterPlanes<T, 2>, FilterPlanes<T, 3>,
      FilterPlanes<T, 4>, FilterPlanes<T, 5>, FilterPlanes<T, 6>};
  for (int64_t first = 0; first < product.filters;) {
    const int count = NextTileRows(product.filters - first);
    kLoops[count - 1](product, w + first * product.terms, y + first * product.y_step);
    first += count;
  }
}

// The terms from `first` on, against some filters. Spare terms repeat the last one.
template <typename T, int kFilters, int kTerms>
HWY_INLINE void CorrelateTile(const PlanarProduct<T>& product, int64_t first, const T* dy, T* dw) {
  const hn::ScalableTag<T> d;
  const T* terms[kTerms];
  FLATGRAD_UNROLL
  for (int k = 0; k < kTerms; ++k)
    terms[k] = product.x + product.offsets[std::min(first + k, product.terms - 1)];
  RegisterTile<T, kFilters, kTerms> tile;
  for (int64_t i = 0; i < product.pixels; i += kLanesOf<T>) {
    hn::Vec<decltype(d)> pixels[kTerms];
    FLATGRAD_UNROLL
    for (int k = 0; k < kTerms; ++k) pixels[k] = hn::LoadU(d, terms[k] + i);
    FLATGRAD_UNROLL
    for (int f = 0; f < kFilters; ++f) {
      auto upstream = hn::LoadU(d, dy + f * product.y_step + i);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
      asm("" : "+v"(upstream.raw));  // Or else GCC loads it again for each use.
#endif
      FLATGRAD_UNROLL
      for (int k = 0; k < kTerms; ++k)
        tile.sums[f][k] = hn::MulAdd(upstream, pixels[k], tile.sums[f][k]);
    }
  }
  FLATGRAD_UNROLL
  for (int k = 0; k < kTerms; ++k) {
    if (first + k >= product.terms) break;
    FLATGRAD_UNROLL
    for (int f = 0; f < kFilters; ++f) {
      dw[f * product.terms + first + k] += hn::GetLane(hn::SumOfLanes(d, tile.sums[f][k]));
    }
  }
}

template <typename T, int kFilters>
HWY_NOINLINE void CorrelatePlanes(const PlanarProduct<T>& product, const T* dy, T* dw) {
  constexpr int kTerms = kFilters == 1 ? 5 : kFilters <= 4 || kTileVectors > 2 ? 3 : 2;
  for (int64_t first = 0; first < product.terms; first += kTerms) {
    CorrelateTile<T, kFilters, kTerms>(product, first, dy, dw);
  }
}

template <typename T>
void Correlate(const PlanarProduct<T>& product, const T* dy, T* dw) {
  static constexpr decltype(&Correlate<T>) kLoops[kTileRows] = {
      CorrelatePlanes<T, 1>, CorrelatePlanes<T, 2>, CorrelatePlanes<T, 3>,
      CorrelatePlanes<T, 4>, CorrelatePlanes<T, 5>, CorrelatePlanes<T, 6>};
  for (int64_t first = 0; first < product.filters;) {
    const int count = NextTileRows(product.filters - first);
    kLoops[count - 1](product, dy + first * product.y_step, dw + first * product.terms);
    first += count;
  }
}

template <typename T>
constexpr PlanarLoops<T> kPlanarLoops = {Filter<T>, Correlate<T>};

PerFloat<PlanarLoops> Loops() { return {kPlanarLoops<float>, kPlanarLoops<double>}; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(Loops);

PerFloat<PlanarLoops> FindPlanarLoops() { return HWY_DYNAMIC_DISPATCH(Loops)(); }

}  // namespace flatgrad::kernels
#endif
