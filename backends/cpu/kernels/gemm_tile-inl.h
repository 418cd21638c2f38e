// The register tile of the matrix product, for kernels that feed it in their own way.
//
// Each step of depth loads a few vectors of the right operand and broadcasts one element of each
// row of the left, so the left operand may have any strides. A sum runs in order of depth, and its
// bits do not depend on the tile's shape or on its place in the tile.

#if defined(FLATGRAD_OPS_KERNELS_GEMM_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_OPS_KERNELS_GEMM_TILE_INL_H_
#undef FLATGRAD_OPS_KERNELS_GEMM_TILE_INL_H_
#else
#define FLATGRAD_OPS_KERNELS_GEMM_TILE_INL_H_
#endif

#include <cstdint>

#include "backends/cpu/kernels/narrow_dots-inl.h"
#include "hwy/highway.h"

// Sums stay in registers only if every loop over them is unrolled.
#ifndef FLATGRAD_UNROLL
#define FLATGRAD_UNROLL _Pragma("GCC unroll 16")
#endif

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

// 6 x 2 sums, 2 loaded vectors and a broadcast fill 15 of 16 registers; 6 x 4 fills 29 of 32.
inline constexpr int kTileRows = 6;
#if HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
inline constexpr int kTileVectors = 4;
#else
inline constexpr int kTileVectors = 2;
#endif

template <typename T>
inline constexpr int kPanelColumns = kTileVectors* kLanesOf<T>;

// How many of the `remaining` rows the next tile takes. Two pipes with a latency of four cycles
// need eight sums in flight, so 8 rows go as 4 + 4 rather than 6 + 2.
constexpr int NextTileRows(int64_t remaining) {
  if (remaining >= kTileRows + 4) return kTileRows;
  return static_cast<int>(remaining <= kTileRows ? remaining : (remaining + 1) / 2);
}

template <bool kPairs, class V>
HWY_INLINE V AddProducts(V a, V b, V sums) {
  if constexpr (kPairs) {
    return AddPairProducts(a, b, sums);
  } else {
    return hn::MulAdd(a, b, sums);
  }
}

// With kPairs, the operands hold pairs of bfloat16, and a step of depth is one pair.
template <typename T, int kRows, int kVectors, bool kPairs = false>
struct RegisterTile {
  using D = hn::ScalableTag<T>;
  static constexpr int kLanes = kLanesOf<T>;

  // Starts at zero. On Arm, GCC could not inline the vectors' constructors into an implicit one.
  HWY_INLINE RegisterTile() {
    FLATGRAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(D());
    }
  }

  // sums[r][j] += a[r * a_row_step + k * a_depth_step] * b[k * b_depth_step + j] for k < depth.
  // A tile of more than kTileVectors finds the rest of its columns `b_panel_step` further on.
  // With kPrefetch, each step also asks for a cache line, at ahead + k * ahead_step.
  template <bool kPrefetch = false>
  HWY_INLINE void Accumulate(const T* a, int64_t a_row_step, int64_t a_depth_step, const T* b,
                             int64_t b_depth_step, int64_t depth, int64_t b_panel_step = 0,
                             const std::byte* ahead = nullptr, int64_t ahead_step = 0) {
    // Two bases, so that x86 reaches all six rows by scaled indexing.
    const T* lower = kRows > 3 ? a + 3 * a_row_step : a;
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
      if constexpr (kPrefetch) __builtin_prefetch(ahead + k * ahead_step, 0, 2);
      hn::Vec<D> right[kVectors];
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        right[v] = hn::LoadU(D(), b + v / kTileVectors * b_panel_step + v % kTileVectors * kLanes);
      }
      FLATGRAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const T* base = r < 3 ? a : lower;
        const auto left = hn::Set(D(), base[r % 3 * a_row_step]);
        FLATGRAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = AddProducts<kPairs>(left, right[v], sums[r][v]);
        }
      }
      a += a_depth_step;
      lower += a_depth_step;
      b += b_depth_step;
    }
  }

  HWY_INLINE void AddFrom(const T* c, int64_t row_step) {
    FLATGRAD_UNROLL
    for (int r = 0; r < kRows; ++r, c += row_step) {
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = hn::Add(sums[r][v], hn::LoadU(D(), c + v * kLanes));
      }
    }
  }

  HWY_INLINE void Store(T* c, int64_t row_step) const {
    FLATGRAD_UNROLL
    for (int r = 0; r < kRows; ++r, c += row_step) {
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[r][v], D(), c + v * kLanes);
    }
  }

  hn::Vec<D> sums[kRows][kVectors];
};

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
