// The vector loops of pool.h. Lanes run along the channels.
#include <limits>

#include "backends/cpu/kernels/pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/pool_loops.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

template <typename T>
struct Summing {
  using D = hn::ScalableTag<T>;

  HWY_INLINE Summing() : value(hn::Zero(D())) {}  // See RegisterTile for why it is written out.
  HWY_INLINE void Start(int64_t /*pixel*/) {}
  HWY_INLINE void Take(hn::Vec<D> x, int64_t /*pixel*/) { value = hn::Add(value, x); }
  HWY_INLINE void Store(const PoolRun<T>& run, int64_t at, int64_t lanes) const {
    StorePartial(value, D(), run.y + at, lanes);
  }

  hn::Vec<D> value;
};

template <typename T, bool kWinners>
struct Maximising {
  using D = hn::ScalableTag<T>;
  using Ints = hn::Rebind<Winner<T>, D>;

  static HWY_INLINE hn::Vec<D> Bits(int64_t pixel) {
    return hn::BitCast(D(), hn::Set(Ints(), static_cast<Winner<T>>(pixel)));
  }
  HWY_INLINE Maximising()
      : value(hn::Set(D(), -std::numeric_limits<T>::infinity())), winner(value) {}
  HWY_INLINE void Start(int64_t pixel) { winner = Bits(pixel); }
  HWY_INLINE void Take(hn::Vec<D> x, int64_t pixel) {
    const auto wins = hn::Or(hn::Gt(x, value), hn::IsNaN(x));
    value = hn::IfThenElse(wins, x, value);
    if constexpr (kWinners) winner = hn::IfThenElse(wins, Bits(pixel), winner);
  }
  HWY_INLINE void Store(const PoolRun<T>& run, int64_t at, int64_t lanes) const {
    StorePartial(value, D(), run.y + at, lanes);
    if constexpr (kWinners) {
      StorePartial(hn::BitCast(Ints(), winner), Ints(), run.winners + at, lanes);
    }
  }

  hn::Vec<D> value;
  hn::Vec<D> winner;
};

// kCount vectors that share the walk over the taps. Each is `pixel_step` pixels of y and
// `channel_step` channels after the one before.
template <class State, int kCount, bool kPartial, typename T>
HWY_INLINE void PoolVectors(const PoolRun<T>& run, int64_t pixel, int64_t pixel_step,
                            int64_t channel, int64_t channel_step) {
  const hn::ScalableTag<T> d;
  const int64_t lanes = kPartial ? run.channels - channel : kLanesOf<T>;
  const int64_t first = run.first + pixel * run.stride;
  const int64_t shift = pixel_step * run.stride;
  const int64_t step = shift * run.channels + channel_step;
  State states[kCount];
  for (int i = 0; i < kCount; ++i) states[i].Start(run.taps[0] == 0 ? -1 : first + i * shift);
  for (int64_t plane = 0; plane < run.taps[0]; ++plane) {
    for (int64_t row = 0; row < run.taps[1]; ++row) {
      int64_t at = first + plane * run.tap_steps[0] + row * run.tap_steps[1];
      for (int64_t left = run.taps[2]; left > 0; --left, at += run.tap_steps[2]) {
        const T* from = run.image + at * run.channels + channel;
        for (int i = 0; i < kCount; ++i) {
          const T* x = from + i * step;
          states[i].Take(kPartial ? LoadPartial(d, x, lanes) : hn::LoadU(d, x), at + i * shift);
        }
      }
    }
  }
  for (int i = 0; i < kCount; ++i) {
    states[i].Store(run, (pixel + i * pixel_step) * run.channels + channel + i * channel_step,
                    lanes);
  }
}

constexpr int kTogether = 4;

template <class State, bool kPartial, typename T>
HWY_INLINE void PoolAlongPixels(const PoolRun<T>& run, int64_t channel) {
  if (run.pixels < kTogether) {
    for (int64_t i = 0; i < run.pixels; ++i) PoolVectors<State, 1, kPartial>(run, i, 0, channel, 0);
    return;
  }
  for (int64_t i = 0; i < run.pixels; i += kTogether) {  // The last ones overlap those before.
    PoolVectors<State, kTogether, kPartial>(run, std::min(i, run.pixels - kTogether), 1, channel,
                                            0);
  }
}

template <class State, typename T>
void PoolPixels(const PoolRun<T>& shared) {
  const PoolRun<T> run = shared;  // No store can change a copy, so it stays in registers.
  constexpr int64_t kLanes = kLanesOf<T>;
  const int64_t wide = run.channels - run.channels % (kTogether * kLanes);
  for (int64_t pixel = 0; wide > 0 && pixel < run.pixels; ++pixel) {
    for (int64_t channel = 0; channel < wide; channel += kTogether * kLanes) {
      PoolVectors<State, kTogether, false>(run, pixel, 0, channel, kLanes);
    }
  }
  int64_t channel = wide;
  for (; channel + kLanes <= run.channels; channel += kLanes) {
    PoolAlongPixels<State, false>(run, channel);
  }
  if (channel < run.channels) PoolAlongPixels<State, true>(run, channel);
}

template <typename T>
void MaxOfPixels(const PoolRun<T>& run) {
  if (run.winners != nullptr) return PoolPixels<Maximising<T, true>>(run);
  PoolPixels<Maximising<T, false>>(run);
}

template <typename T>
constexpr PoolLoops<T> kLoops = {MaxOfPixels<T>, PoolPixels<Summing<T>, T>};

PerFloat<PoolLoops> Loops() { return {kLoops<float>, kLoops<double>}; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(Loops);

PerFloat<PoolLoops> FindPoolLoops() { return HWY_DYNAMIC_DISPATCH(Loops)(); }

}  // namespace flatgrad::kernels
#endif
