// The instructions that multiply several narrow numbers and add them to each lane, which Highway
// 1.0.3 lacks. They are assembly, so that they need no target of their own; a kernel that uses one
// must first have asked the CPU.
//
// A *pair* is two bfloat16 in the place of one float, the earlier in its lower half.

#if defined(FLATGRAD_NARROW_DOTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_NARROW_DOTS_INL_H_
#undef FLATGRAD_NARROW_DOTS_INL_H_
#else
#define FLATGRAD_NARROW_DOTS_INL_H_
#endif

#include <cstdint>

#include "backends/cpu/kernels/lanes-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

// Whether this target has the functions on pairs. Where it has not, they are only declared, so use
// them under `if constexpr`.
inline constexpr bool kHasPairs = HWY_TARGET == HWY_AVX3;

// sums + a's first * b's first + a's second * b's second, in float32. Subnormals count as zero.
template <class V>
HWY_INLINE V AddPairProducts(V a, V b, V sums);
// Rounds to nearest even. Lane i has the pair (first[i], second[i]).
template <class V>
HWY_INLINE V PairAcross(V first, V second);
// The same for neighbours: the pairs of `lower` and then those of `upper`.
template <class V>
HWY_INLINE V PairAlong(V lower, V upper);

#if HWY_TARGET == HWY_AVX3

template <class V>
HWY_INLINE V AddPairProducts(V a, V b, V sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
  return sums;
}

template <class V>
HWY_INLINE V PairAlong(V lower, V upper) {
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(lower.raw) : "v"(lower.raw), "v"(upper.raw));
  return lower;
}

template <class V>
HWY_INLINE V PairAcross(V first, V second) {
  const hn::ScalableTag<uint32_t> words;
  const auto lane = hn::Iota(words, 0);
  const auto order = hn::Or(lane, hn::ShiftLeft<16>(hn::Add(lane, hn::Set(words, 16))));
  const auto halves = hn::BitCast(words, PairAlong(first, second));
  return hn::BitCast(hn::DFromV<V>(),
                     decltype(halves){_mm512_permutexvar_epi16(order.raw, halves.raw)});
}

#endif

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
