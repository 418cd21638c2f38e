#include "backends/cpu/kernels/depthwise_loops.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/depthwise_loops.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// With kNarrow, all the channels are less than a vector.
template <typename T, int kTaps, int kStride, bool kNarrow>
struct Sliding {
  using D = hn::ScalableTag<T>;
  static constexpr int kColumns = (kStrip - 1) * kStride + kTaps;

  // Some pixels of a line, at one vector of the channels.
  struct Strip {
    int64_t first;
    int64_t count;
    int64_t channel;
    uint32_t inside;  // A bit for each column.
  };

  static HWY_INLINE hn::Vec<D> Load(const DepthwiseLine<T>& line, const T* from) {
    return kNarrow ? LoadPartial(D(), from, line.channels) : hn::LoadU(D(), from);
  }
  static HWY_INLINE void Store(const DepthwiseLine<T>& line, hn::Vec<D> value, T* to) {
    kNarrow ? StorePartial(value, D(), to, line.channels) : hn::StoreU(value, D(), to);
  }

  static HWY_INLINE uint32_t ColumnsInside(const TapRow& row, int64_t first) {
    const auto below = [&](int64_t column) {
      return (uint32_t{1} << std::clamp<int64_t>(column - first * kStride, 0, kColumns)) - 1;
    };
    return below(row.inside.end) & ~below(row.inside.begin);
  }

  // Calls meet(pixel, tap, source) for the columns of one row that exist.
  template <class Meet>
  static HWY_INLINE void Slide(const DepthwiseLine<T>& line, const TapRow& row, const Strip& strip,
                               Meet meet) {
    uint32_t inside = kTaps > 1 ? strip.inside : ColumnsInside(row, strip.first);
    asm volatile("" : "+r"(inside));  // Or else GCC takes it apart beforehand, onto the stack.
    int64_t at = row.source + strip.first * kStride * line.column_step + strip.channel;
#pragma GCC unroll 32
    for (int column = 0; column < kColumns; ++column, at += line.column_step) {
      asm("" : "+r"(at));  // Or else GCC keeps every column's offset, on the stack.
      if (HWY_UNLIKELY((inside >> column & 1) == 0)) continue;
      auto source = Load(line, line.source + at);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
      if constexpr (kTaps > 1) asm("" : "+v"(source.raw));  // Or else every tap loads it again.
#endif
      FLATGRAD_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const int start = column - tap;
        if (start >= 0 && start % kStride == 0 && start / kStride < kStrip) {
          meet(start / kStride, tap, source);
        }
      }
    }
  }

  // The last vector overlaps the one before it, and `visit` learns by how many lanes.
  template <class Visit>
  static HWY_INLINE void ForEachStrip(const DepthwiseLine<T>& line, Visit visit) {
    const int64_t last = kNarrow ? 0 : line.channels - kLanesOf<T>;
    for (int64_t first = 0; first < line.pixels; first += kStrip) {
      Strip strip = {first, std::min<int64_t>(kStrip, line.pixels - first)};
      if (kTaps > 1 && line.row_count > 0) strip.inside = ColumnsInside(line.rows[0], first);
      for (int64_t channel = 0; channel < line.channels; channel += kLanesOf<T>) {
        strip.channel = std::min(channel, last);
        if (line.fetching != nullptr) line.fetching->Step();
        visit(strip, channel - strip.channel);
      }
    }
  }

  static void Filter(const DepthwiseLine<T>& shared, const T* weights, T* y) {
    const DepthwiseLine<T> line = shared;  // No store can change a copy.
    ForEachStrip(line, [&](const Strip& strip, int64_t /*overlap*/) HWY_ATTR {
      RegisterTile<T, 1, kStrip> tile;
      for (const TapRow* row = line.rows; row != line.rows + line.row_count; ++row) {
        hn::Vec<D> taps[kTaps];
        FLATGRAD_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          taps[tap] = Load(line, weights + row->weights + tap * line.tap_step + strip.channel);
        }
        Slide(line, *row, strip, [&](int pixel, int tap, hn::Vec<D> source) HWY_ATTR {
          tile.sums[0][pixel] = hn::MulAdd(source, taps[tap], tile.sums[0][pixel]);
        });
      }
      int64_t at = strip.first * line.pixel_step + strip.channel;
      FLATGRAD_UNROLL
      for (int pixel = 0; pixel < kStrip; ++pixel, at += line.pixel_step) {
        asm("" : "+r"(at));
        if (pixel < strip.count) Store(line, tile.sums[0][pixel], y + at);
      }
    });
  }

  static void Correlate(const DepthwiseLine<T>& shared, const T* dy, T* dw) {
    const DepthwiseLine<T> line = shared;
    ForEachStrip(line, [&](const Strip& strip, int64_t overlap) HWY_ATTR {
      RegisterTile<T, 1, kStrip> upstream;
      int64_t at = strip.first * line.pixel_step + strip.channel;
      FLATGRAD_UNROLL
      for (int pixel = 0; pixel < kStrip; ++pixel, at += line.pixel_step) {
        asm("" : "+r"(at));
        if (pixel < strip.count) upstream.sums[0][pixel] = Load(line, dy + at);
      }
      const auto seen = hn::FirstN(D(), overlap);
      for (const TapRow* row = line.rows; row != line.rows + line.row_count; ++row) {
        RegisterTile<T, 1, kTaps> tile;
        Slide(line, *row, strip, [&](int pixel, int tap, hn::Vec<D> source) HWY_ATTR {
          // A pixel that does not exist would turn an infinity into NaN.
          if (HWY_UNLIKELY(pixel >= strip.count)) return;
          tile.sums[0][tap] = hn::MulAdd(source, upstream.sums[0][pixel], tile.sums[0][tap]);
        });
        FLATGRAD_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          T* to = dw + row->weights + tap * line.tap_step + strip.channel;
          Store(line, hn::Add(Load(line, to), hn::IfThenZeroElse(seen, tile.sums[0][tap])), to);
        }
      }
    });
  }
};

template <typename T, int kTaps, int kStride, bool kNarrow = false>
constexpr DepthwiseLoops<T> kLoops = {kTaps, kStride, Sliding<T, kTaps, kStride, kNarrow>::Filter,
                                      Sliding<T, kTaps, kStride, kNarrow>::Correlate};

template <typename T>
DepthwiseLoops<T> ForSingleTaps(int64_t channels) {
  return channels < kLanesOf<T> ? kLoops<T, 1, 1, true> : kLoops<T, 1, 1>;
}

template <typename T>
DepthwiseLoops<T> ForRows(int64_t taps, int64_t stride, int64_t channels) {
  if constexpr (kLanesOf<T> != 1) {
    // The common windows, and the phases of their input gradients.
    for (const DepthwiseLoops<T>& loops : {kLoops<T, 2, 1>, kLoops<T, 3, 1>, kLoops<T, 3, 2>,
                                           kLoops<T, 5, 1>, kLoops<T, 5, 2>, kLoops<T, 7, 1>}) {
      if (loops.taps == taps && loops.stride == stride && channels >= kLanesOf<T>) return loops;
    }
  }
  return ForSingleTaps<T>(channels);
}

DepthwiseLoops<float> FloatLoops(int64_t taps, int64_t stride, int64_t channels) {
  return ForRows<float>(taps, stride, channels);
}

DepthwiseLoops<double> DoubleLoops(int64_t channels) { return ForSingleTaps<double>(channels); }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(FloatLoops);
HWY_EXPORT(DoubleLoops);

template <>
DepthwiseLoops<float> FindDepthwiseLoops(int64_t taps, int64_t stride, int64_t channels) {
  return HWY_DYNAMIC_DISPATCH(FloatLoops)(taps, stride, channels);
}

template <>
DepthwiseLoops<double> FindDepthwiseLoops(int64_t /*taps*/, int64_t /*stride*/, int64_t channels) {
  return HWY_DYNAMIC_DISPATCH(DoubleLoops)(channels);
}

}  // namespace flatgrad::kernels
#endif
