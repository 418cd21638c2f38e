// Rounds vectors of floats to bytes.

#if defined(FLATGRAD_LEVELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_LEVELS_INL_H_
#undef FLATGRAD_LEVELS_INL_H_
#else
#define FLATGRAD_LEVELS_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/lanes-inl.h"
#include "backends/cpu/kernels/levels.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;

// Up to a vector's worth. Reads nothing past them.
class Rounder {
 public:
  static constexpr int64_t kLanes = kLanesOf<float>;

  HWY_INLINE explicit Rounder(const Levels& levels)
      : low_(hn::Set(FloatTag(), static_cast<float>(levels.low - levels.zero))),
        high_(hn::Set(FloatTag(), static_cast<float>(levels.high - levels.zero))),
        zero_(static_cast<uint8_t>(levels.zero)) {}

  // Writes the first `count` lanes, from one to all.
  HWY_INLINE void Store(Floats steps, uint8_t* to, int64_t count) const {
    const hn::Rebind<uint8_t, FloatTag> d;
    const auto words = hn::BitCast(hn::RebindToUnsigned<FloatTag>(), Whole(steps));
    StoreUpTo(hn::Add(hn::TruncateTo(d, words), hn::Set(d, zero_)), d, to, count);
  }

  // The same for four vectors.
  HWY_INLINE void StoreFour(Floats a, Floats b, Floats c, Floats e, uint8_t* to,
                            int64_t count = 4 * kLanes) const {
#if HWY_TARGET == HWY_SCALAR
    const Floats all[] = {a, b, c, e};
    for (int64_t i = 0; i < count; ++i) Store(all[i], to + i, 1);
#else
    const hn::ScalableTag<uint8_t> d;
    const auto bytes =
        hn::ConcatEven(d, hn::BitCast(d, Halves(c, e)), hn::BitCast(d, Halves(a, b)));
    StoreUpTo(hn::Add(bytes, hn::Set(d, zero_)), d, to, count);
#endif
  }

  // Writes `count` bytes. source.Steps(i, n) gives the n lanes that start at i.
  template <typename Source>
  HWY_INLINE void StoreRow(const Source& source, uint8_t* to, int64_t count) const {
    int64_t i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
      StoreFour(source.Steps(i, kLanes), source.Steps(i + kLanes, kLanes),
                source.Steps(i + 2 * kLanes, kLanes), source.Steps(i + 3 * kLanes, kLanes), to + i);
    }
    for (; i < count; i += kLanes) {
      const int64_t lanes = std::min(kLanes, count - i);
      Store(source.Steps(i, lanes), to + i, lanes);
    }
  }

 private:
  // Near 1.5 * 2^23 a float has no fraction, so the sum rounds, and its last bits count the steps.
  HWY_INLINE Floats Whole(Floats steps) const {
    return hn::Add(hn::Min(hn::Max(steps, low_), high_), hn::Set(FloatTag(), 0x1.8p23F));
  }

#if HWY_TARGET != HWY_SCALAR
  HWY_INLINE hn::Vec<hn::ScalableTag<uint16_t>> Halves(Floats first, Floats second) const {
    const hn::ScalableTag<uint16_t> d;
    return hn::ConcatEven(d, hn::BitCast(d, Whole(second)), hn::BitCast(d, Whole(first)));
  }
#endif

  Floats low_;
  Floats high_;
  uint8_t zero_;
};

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
