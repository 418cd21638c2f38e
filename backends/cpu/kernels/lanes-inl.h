// Small lane-wise helpers that Highway 1.0.3 lacks or gets wrong: maxima that keep a NaN, loads and
// stores of a row's tail, and a way out to scalar code for rare lanes.
//
// Include this after hwy/foreach_target.h. The portable target has one lane and no fused
// multiply-add.

#if defined(FLATGRAD_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_LANES_INL_H_
#undef FLATGRAD_LANES_INL_H_
#else
#define FLATGRAD_LANES_INL_H_
#endif

#include <cstdint>
#include <cstring>

#include "hwy/highway.h"

// Beside vector targets, the portable one serves only old CPUs, so it is compiled for size.
#if HWY_TARGET == HWY_SCALAR && HWY_TARGETS != HWY_SCALAR && HWY_COMPILER_GCC_ACTUAL
#undef HWY_BEFORE_NAMESPACE
#undef HWY_AFTER_NAMESPACE
#define HWY_BEFORE_NAMESPACE() \
  HWY_PRAGMA(GCC push_options) HWY_PRAGMA(GCC optimize("Os")) static_assert(true)
#define HWY_AFTER_NAMESPACE() HWY_PRAGMA(GCC pop_options) static_assert(true)
#endif

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// The elements of type T in one vector. No target that we build has scalable vectors.
template <typename T>
inline constexpr int64_t kLanesOf = hn::MaxLanes(hn::ScalableTag<T>());

// Clamps that let a NaN in `x` through, and ignore one in `limit`.
template <class V>
HWY_INLINE V AtLeast(V x, V limit) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
  return hn::Max(limit, x);  // x86 returns the second operand when the two are unordered.
#else
  return hn::IfThenElse(hn::Gt(limit, x), limit, x);
#endif
}

template <class V>
HWY_INLINE V AtMost(V x, V limit) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
  return hn::Min(limit, x);
#else
  return hn::IfThenElse(hn::Lt(limit, x), limit, x);
#endif
}

// NaN if either operand is.
template <class V>
HWY_INLINE V MaxOrNaN(V a, V b) {
  return hn::IfThenElse(hn::IsNaN(b), b, AtLeast(a, b));
}

template <class V>
HWY_INLINE V MinOrNaN(V a, V b) {
  return hn::IfThenElse(hn::IsNaN(b), b, AtMost(a, b));
}

// upstream * slope, but 0 for a zero upstream even if the slope is infinite or NaN.
template <class V>
HWY_INLINE V Chain(V upstream, V slope) {
  return hn::IfThenZeroElse(hn::Eq(upstream, hn::Zero(hn::DFromV<V>())), hn::Mul(upstream, slope));
}

// The first `count` elements, from none to a whole vector, then zeros. Reads nothing past them.
template <class D, typename T = hn::TFromD<D>>
HWY_INLINE hn::Vec<D> LoadPartial(D d, const T* from, int64_t count) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  if constexpr (sizeof(T) >= 4 || HWY_TARGET <= HWY_AVX3) {
    return hn::MaskedLoad(hn::FirstN(d, count), d, from);
  }
#endif
  HWY_ALIGN T lanes[hn::MaxLanes(D())] = {};
  std::memcpy(lanes, from, count * sizeof(T));
  return hn::Load(d, lanes);
}

// The same, with `fill` in the other lanes.
template <class D, typename T = hn::TFromD<D>>
HWY_INLINE hn::Vec<D> LoadPartialOr(hn::Vec<D> fill, D d, const T* from, int64_t count) {
  return hn::IfThenElse(hn::FirstN(d, count), LoadPartial(d, from, count), fill);
}

// Writes the first `count` lanes, from none to all, as a half, a quarter and so on. A masked store
// lies over what follows it, and a load from there must wait for it: work in place on dense rows of
// 72 floats took 2.5 times as long.
template <class D, typename T = hn::TFromD<D>>
HWY_INLINE void StoreByHalves(hn::Vec<D> v, D d, T* to, int64_t count) {
  constexpr int64_t kCount = hn::MaxLanes(D());
  if (count >= kCount) return hn::StoreU(v, d, to);
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kCount > 1) {
    if (count == 0) return;
    const hn::Half<D> half;
    auto rest = hn::LowerHalf(half, v);
    if (count >= kCount / 2) {
      hn::StoreU(rest, half, to);
      rest = hn::UpperHalf(half, v);
      to += kCount / 2;
    }
    if constexpr (kCount > 2) StoreByHalves(rest, half, to, count & (kCount / 2 - 1));
  }
#endif
}

// The same in the fewest instructions. AVX2's masked store is microcoded on AMD, and NEON has none.
template <class D, typename T = hn::TFromD<D>>
HWY_INLINE void StorePartial(hn::Vec<D> v, D d, T* to, int64_t count) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  hn::BlendedStore(v, hn::FirstN(d, count), d, to);
#else
  StoreByHalves(v, d, to, count);
#endif
}

// Those two for a count that may also be more than a vector.
template <class D>
HWY_INLINE hn::Vec<D> LoadUpTo(D d, const hn::TFromD<D>* from, int64_t count) {
  return count >= static_cast<int64_t>(hn::MaxLanes(D())) ? hn::LoadU(d, from)
                                                          : LoadPartial(d, from, count);
}

template <class D>
HWY_INLINE void StoreUpTo(hn::Vec<D> v, D d, hn::TFromD<D>* to, int64_t count) {
  count >= static_cast<int64_t>(hn::MaxLanes(D())) ? hn::StoreU(v, d, to)
                                                   : StorePartial(v, d, to, count);
}

// `fast` where `easy` holds, and exact(a, b) in the other lanes. Easy lanes keep their bits, so a
// result does not depend on its neighbours.
template <class D, typename T = hn::TFromD<D>>
HWY_INLINE hn::Vec<D> PatchHardLanes(D d, hn::Mask<D> easy, hn::Vec<D> fast, hn::Vec<D> a,
                                     hn::Vec<D> b, T (*exact)(T, T)) {
  if (HWY_LIKELY(hn::AllTrue(d, easy))) return fast;
  constexpr size_t kCount = hn::MaxLanes(D());
  HWY_ALIGN T lanes[3][kCount];
  hn::Store(a, d, lanes[0]);
  hn::Store(b, d, lanes[1]);
  hn::Store(hn::IfThenElseZero(easy, hn::Set(d, 1)), d, lanes[2]);
#pragma GCC unroll 1
  for (size_t i = 0; i < kCount; ++i) {
    if (lanes[2][i] == 0) lanes[2][i] = exact(lanes[0][i], lanes[1][i]);
  }
  return hn::IfThenElse(easy, fast, hn::Load(d, lanes[2]));
}

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
