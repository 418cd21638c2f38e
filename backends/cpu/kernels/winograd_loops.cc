#include "backends/cpu/kernels/winograd_loops.h"

#include <cmath>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/winograd_loops.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// The points are 0, a, -a, b, -b and infinity, in this order, with a b = 1.
constexpr double kA = 2.0 / 3;
constexpr double kB = 3.0 / 2;

template <class V>
HWY_INLINE V Times(double factor, V x) {
  return hn::Mul(hn::Set(hn::DFromV<V>(), factor), x);
}

template <class V>
HWY_INLINE V TimesPlus(double factor, V x, V y) {
  return hn::MulAdd(hn::Set(hn::DFromV<V>(), factor), x, y);
}

// y[0], y[1] = even + p odd, even - p odd.
template <class V>
HWY_INLINE void AtBothSigns(double p, V even, V odd, V* y) {
  y[0] = TimesPlus(p, odd, even);
  y[1] = hn::NegMulAdd(hn::Set(hn::DFromV<V>(), p), odd, even);
}

// Each result weighs the pixels by the coefficients of the polynomial that is zero at all the other
// finite points.
struct Vanishing {
  static constexpr int kFrom = 6;
  static constexpr int kTo = 6;

  template <class V>
  static HWY_INLINE void Apply(const V* x, V* y) {
    constexpr double kSquares = kA * kA + kB * kB;
    y[0] = TimesPlus(-kSquares, x[2], hn::Add(x[0], x[4]));
    AtBothSigns(kA, TimesPlus(-kB * kB, x[2], x[4]), TimesPlus(-kB * kB, x[1], x[3]), y + 1);
    AtBothSigns(kB, TimesPlus(-kA * kA, x[2], x[4]), TimesPlus(-kA * kA, x[1], x[3]), y + 3);
    y[5] = TimesPlus(-kSquares, x[3], hn::Add(x[1], x[5]));
  }
};

// The values at the points of a polynomial with 3 or 4 coefficients.
template <int kCount>
struct Evaluation {
  static constexpr int kFrom = kCount;
  static constexpr int kTo = 6;

  template <class V>
  static HWY_INLINE void Apply(const V* x, V* y) {
    const V last = x[kCount - 1];
    y[0] = x[0];
    AtBothSigns(kA, TimesPlus(kA * kA, x[2], x[0]),
                kCount == 4 ? TimesPlus(kA * kA, last, x[1]) : x[1], y + 1);
    AtBothSigns(kB, TimesPlus(kB * kB, x[2], x[0]),
                kCount == 4 ? TimesPlus(kB * kB, last, x[1]) : x[1], y + 3);
    y[5] = last;
  }
};

// The transpose of Evaluation, with each point divided by its vanishing polynomial's value there.
template <int kCount>
struct Recovery {
  static constexpr int kFrom = 6;
  static constexpr int kTo = kCount;
  static constexpr double kOverA = 1 / (2 * kA * kA * (kA * kA - kB * kB));
  static constexpr double kOverB = 1 / (2 * kB * kB * (kB * kB - kA * kA));
  // The largest factor with which each point enters a result.
  static constexpr double kGainB = kOverB * kB * kB * (kCount == 4 ? kB : 1);
  static constexpr double kGains[] = {1, -kOverA, -kOverA, kGainB, kGainB, 1};

  template <class V>
  static HWY_INLINE void Apply(const V* x, V* y) {
    const V even_a = hn::Add(x[1], x[2]);
    const V even_b = hn::Add(x[3], x[4]);
    const V odd_a = hn::Sub(x[1], x[2]);
    const V odd_b = hn::Sub(x[3], x[4]);
    y[0] = TimesPlus(kOverA, even_a, TimesPlus(kOverB, even_b, x[0]));
    y[1] = TimesPlus(kOverA * kA, odd_a, Times(kOverB * kB, odd_b));
    if constexpr (kCount == 3) {
      y[2] = TimesPlus(kOverA * kA * kA, even_a, TimesPlus(kOverB * kB * kB, even_b, x[5]));
    } else {
      y[2] = TimesPlus(kOverA * kA * kA, even_a, Times(kOverB * kB * kB, even_b));
      y[3] = TimesPlus(kOverA * kA * kA * kA, odd_a, TimesPlus(kOverB * kB * kB * kB, odd_b, x[5]));
    }
  }
};

// Applies a transform along both axes of a square, and transposes it, so that both sides are
// visited in order. The way back from the planes undoes the transposition.
template <class Transform, typename T, class Source, class Sink>
HWY_INLINE void TransformSquare(Source&& source, Sink&& sink) {
  using V = hn::Vec<hn::ScalableTag<T>>;
  constexpr int kFrom = Transform::kFrom;
  constexpr int kTo = Transform::kTo;
  V rows[kFrom][kTo];
#pragma GCC unroll 6
  for (int i = 0; i < kFrom; ++i) {
    V line[kFrom];
#pragma GCC unroll 6
    for (int j = 0; j < kFrom; ++j) line[j] = source.Load(i * kFrom + j);
    Transform::Apply(line, rows[i]);
  }
#pragma GCC unroll 6
  for (int j = 0; j < kTo; ++j) {
    V line[kFrom];
    V column[kTo];
#pragma GCC unroll 6
    for (int i = 0; i < kFrom; ++i) line[i] = rows[i][j];
    Transform::Apply(line, column);
#pragma GCC unroll 6
    for (int i = 0; i < kTo; ++i) sink.Store(column[i], j * kTo + i);
  }
}

// Vectors at even steps, which are visited in order.
template <typename T, int kAheadBytes = 0>
struct Cursor {
  using D = hn::ScalableTag<std::remove_const_t<T>>;

  HWY_INLINE hn::Vec<D> Load(int /*index*/) { return hn::LoadU(D(), Next()); }
  HWY_INLINE void Store(hn::Vec<D> value, int /*index*/) { hn::StoreU(value, D(), Next()); }
  HWY_INLINE T* Next() {
    T* here = at;
    if (kAheadBytes > 0) __builtin_prefetch(reinterpret_cast<const std::byte*>(here) + kAheadBytes);
    at += step;
    asm("" : "+r"(at));  // Or else GCC keeps all 36 addresses, on the stack.
    return here;
  }

  T* at;
  int64_t step;
};

// Vectors at the same channel of listed pixels.
template <typename T, bool kPartial>
struct Listed {
  using D = hn::ScalableTag<std::remove_const_t<T>>;

  HWY_INLINE hn::Vec<D> Load(int index) const {
    const T* from = pixels[index] + channel;
    __builtin_prefetch(from + ahead);
    return kPartial ? LoadPartial(D(), from, lanes) : hn::LoadU(D(), from);
  }
  HWY_INLINE void Store(hn::Vec<D> value, int index) const {
    __builtin_prefetch(pixels[index] + channel + ahead);
    StorePartial(value, D(), pixels[index] + channel, kPartial ? lanes : hn::MaxLanes(D()));
  }

  T* const* pixels;
  int64_t ahead;  // The same pixel of a later tile is this many elements on.
  int64_t channel;
  int64_t lanes;
};

// Reads the planes for a Recovery, and adds up the sizes of the terms of its results. Their
// rounding errors are some tenths of an epsilon of that.
template <int kCount, typename T, int kAheadBytes = 0>
struct SizedTerms {
  using D = hn::ScalableTag<T>;

  HWY_INLINE SizedTerms(const T* planes, int64_t step)
      : cursor{planes, step}, sums{hn::Zero(D()), hn::Zero(D()), hn::Zero(D())} {}

  HWY_INLINE hn::Vec<D> Load(int index) {
    const auto& gains = Recovery<kCount>::kGains;
    const auto term = cursor.Load(index);
    sums[index % 3] =
        TimesPlus(gains[index / 6] * gains[index % 6], hn::Abs(term), sums[index % 3]);
    return term;
  }
  HWY_INLINE hn::Vec<D> size() const { return hn::Add(hn::Add(sums[0], sums[1]), sums[2]); }

  Cursor<const T, kAheadBytes> cursor;
  hn::Vec<D> sums[3];  // Apart, so that no addition waits for the last.
};

// Whether rounding alone could have made `magnitude` out of terms of this size that cancel.
template <class V>
HWY_INLINE auto IsNoise(V magnitude, V size) {
  return hn::Lt(magnitude, Times(std::numeric_limits<hn::TFromV<V>>::epsilon(), size));
}

// Stores results, and keeps the least of their magnitudes.
template <typename T, bool kPartial>
struct LeastStored {
  using D = hn::ScalableTag<T>;

  HWY_INLINE void Store(hn::Vec<D> value, int index) {
    pixels.Store(value, index);
    least = hn::Min(least, hn::Abs(value));
  }

  Listed<T, kPartial> pixels;
  hn::Vec<D> least;
};

// Stores results, with 0 for noise.
template <typename T>
struct Denoised {
  HWY_INLINE void Store(hn::Vec<hn::ScalableTag<T>> value, int index) {
    cursor.Store(hn::IfThenZeroElse(IsNoise(hn::Abs(value), terms.size()), value), index);
  }

  Cursor<T> cursor;
  const SizedTerms<3, T>& terms;
};

// Walks through tiles, and lists the kSide x kSide pixels of each. `outside` stands in for those
// that do not exist.
template <int kSide, typename T>
class TileWalk {
 public:
  TileWalk(const TiledImages& images, T* pixels, int64_t first, T* outside)
      : images_(images),
        pixels_(pixels),
        outside_(outside),
        image_(first / images.tile_columns / images.tile_rows),
        row_(first / images.tile_columns % images.tile_rows),
        column_(first % images.tile_columns) {}

  HWY_INLINE void ListNext(T** list) {
    const int64_t top = row_ * kWinogradTile - images_.top;
    const int64_t left = column_ * kWinogradTile - images_.left;
    for (int i = 0; i < kSide; ++i) {
      const bool has_row = top + i >= 0 && top + i < images_.height;
      const int64_t first = (image_ * images_.height + top + i) * images_.width + left;
      if (has_row && left >= 0 && left + kSide <= images_.width) {
        for (int j = 0; j < kSide; ++j) *list++ = pixels_ + (first + j) * images_.pixel_step;
        continue;
      }
      for (int j = 0; j < kSide; ++j) {
        const bool exists = has_row && left + j >= 0 && left + j < images_.width;
        *list++ = exists ? pixels_ + (first + j) * images_.pixel_step : outside_;
      }
    }
    if (++column_ < images_.tile_columns) return;
    column_ = 0;
    if (++row_ < images_.tile_rows) return;
    row_ = 0;
    ++image_;
  }

 private:
  TiledImages images_;
  T* pixels_;
  T* outside_;
  int64_t image_;
  int64_t row_;
  int64_t column_;
};

template <class Transform, typename T>
void FromImages(const TiledImages& images, const T* pixels, Interval tiles, int64_t channels,
                const Planes<T>& planes) {
  HWY_ALIGN static constexpr T kZeros[kWinogradChannels] = {};
  TileWalk<Transform::kFrom, const T> walk(images, pixels, tiles.begin, kZeros);
  const int64_t step = planes.plane_step;
  const int64_t ahead = 2 * kWinogradTile * images.pixel_step;
  for (int64_t row = 0; row < tiles.size(); ++row) {
    const T* list[Transform::kFrom * Transform::kFrom];
    walk.ListNext(list);
    T* to = planes.From(row).data;
    int64_t c = 0;
    for (; c + kLanesOf<T> <= channels; c += kLanesOf<T>) {
      TransformSquare<Transform, T>(Listed<const T, false>{list, ahead, c},
                                    Cursor<T, 128>{to + c, step});
    }
    if (c == channels) continue;
    TransformSquare<Transform, T>(Listed<const T, true>{list, ahead, c, channels - c},
                                  Cursor<T, 128>{to + c, step});
  }
}

// Recovers one tile of results, and judges it.
template <typename T>
class OutputTile {
 public:
  using D = hn::ScalableTag<T>;

  HWY_INLINE OutputTile(T* const* pixels, int64_t ahead)
      : pixels_(pixels),
        ahead_(ahead),
        largest_size_(hn::Zero(D())),
        best_least_(hn::Zero(D())),
        finite_(hn::FirstN(D(), kLanesOf<T>)),
        noisy_(hn::FirstN(D(), 0)) {}

  template <bool kPartial>
  HWY_INLINE void Recover(const T* planes, int64_t step, int64_t channel, int64_t lanes) {
    SizedTerms<4, T, 128> terms(planes + channel, step);
    LeastStored<T, kPartial> results{{pixels_, ahead_, channel, lanes},
                                     hn::Set(D(), std::numeric_limits<T>::max())};
    TransformSquare<Recovery<4>, T>(terms, results);
    const auto exists = hn::FirstN(D(), lanes);
    const auto size = kPartial ? hn::IfThenElseZero(exists, terms.size()) : terms.size();
    const auto least = kPartial ? hn::IfThenElseZero(exists, results.least) : results.least;
    hn::StoreU(size, D(), sizes_ + channel);
    largest_size_ = hn::Max(largest_size_, size);
    best_least_ = hn::Max(best_least_, least);
    finite_ = hn::And(finite_, hn::IsFinite(size));
    noisy_ = hn::Or(noisy_, IsNoise(least, size));
  }

  HWY_INLINE TilePixels Doubtful(int64_t channels, const T* outside) const {
    const auto enough = Times(1 / kDwarfed, hn::MaxOfLanes(D(), largest_size_));
    const bool finite = hn::AllTrue(D(), finite_);
    TilePixels doubtful;
    // As a rule, one channel is large enough in all the pixels.
    if (finite && hn::AllFalse(D(), noisy_) && !hn::AllFalse(D(), hn::Ge(best_least_, enough))) {
      return doubtful;
    }
    TilePixels existing;
    bool even = finite;
    for (int index = 0; index < kWinogradPixels; ++index) {
      if (pixels_[index] == outside) continue;
      auto noisy = hn::FirstN(D(), 0);
      auto large = noisy;
      for (int64_t c = 0; c < channels; c += kLanesOf<T>) {
        const auto magnitude =
            hn::Abs(LoadPartial(D(), pixels_[index] + c, std::min(kLanesOf<T>, channels - c)));
        noisy = hn::Or(noisy, IsNoise(magnitude, hn::LoadU(D(), sizes_ + c)));
        large = hn::Or(large, hn::Ge(magnitude, enough));
      }
      existing.set(index);
      doubtful.set(index, !hn::AllFalse(D(), noisy));
      even = even && !hn::AllFalse(D(), large);
    }
    return even ? doubtful : existing;
  }

 private:
  // The terms of an ordinary tile are some 40 times a pixel's largest channel. Up to this many
  // times, float32's errors stay under 1e-4 of that channel.
  static constexpr double kDwarfed = 1024;

  T* const* pixels_;
  int64_t ahead_;
  hn::Vec<D> largest_size_;
  hn::Vec<D> best_least_;
  hn::Mask<D> finite_;
  hn::Mask<D> noisy_;
  T sizes_[kWinogradChannels];
};

template <typename T>
void ToOutputs(const TiledImages& images, T* pixels, Interval tiles, int64_t channels,
               const Planes<T>& planes, TilePixels* doubtful) {
  HWY_ALIGN T discarded[kWinogradChannels];
  TileWalk<kWinogradTile, T> walk(images, pixels, tiles.begin, discarded);
  const int64_t step = planes.plane_step;
  for (int64_t row = 0; row < tiles.size(); ++row) {
    T* list[kWinogradPixels];
    walk.ListNext(list);
    OutputTile<T> tile(list, 2 * kWinogradTile * images.pixel_step);
    const T* from = planes.From(row).data;
    int64_t c = 0;
    for (; c + kLanesOf<T> <= channels; c += kLanesOf<T>) {
      tile.template Recover<false>(from, step, c, kLanesOf<T>);
    }
    if (c < channels) tile.template Recover<true>(from, step, c, channels - c);
    doubtful[row] = tile.Doubtful(channels, discarded);
  }
}

// Magnitudes as integers, which order as they do, with NaN above infinity.
template <typename T>
using Ranks = hn::RebindToSigned<hn::ScalableTag<T>>;

// The largest magnitude in each lane, over all the channels of a pixel.
template <typename T>
HWY_INLINE hn::Vec<Ranks<T>> PeaksOf(const T* pixel, int64_t channels) {
  const hn::ScalableTag<T> d;
  auto peaks = hn::Zero(Ranks<T>());
  int64_t c = 0;
  for (; c + kLanesOf<T> <= channels; c += kLanesOf<T>) {
    peaks = hn::Max(peaks, hn::BitCast(Ranks<T>(), hn::Abs(hn::LoadU(d, pixel + c))));
  }
  if (c == channels) return peaks;
  return hn::Max(peaks, hn::BitCast(Ranks<T>(), hn::Abs(LoadPartial(d, pixel + c, channels - c))));
}

template <int kSide, typename T>
void FlagUneven(const TiledImages& images, const T* pixels, Interval tiles, bool* flags) {
  // With pixels this far apart, float32's errors stay under 1e-3 of one term of the smaller.
  constexpr double kUneven = 256;
  // The transforms gain less than 2^14 together, and products are summed over under 2^8 tiles.
  const T huge = std::sqrt(std::numeric_limits<T>::max()) / 2048;
  const hn::ScalableTag<T> d;
  TileWalk<kSide, const T> walk(images, pixels, tiles.begin, nullptr);
  for (int64_t row = 0; row < tiles.size(); ++row) {
    const T* list[kSide * kSide];
    walk.ListNext(list);
    hn::Vec<Ranks<T>> peaks[kSide * kSide];
    int count = 0;
    auto highest = hn::Zero(Ranks<T>());
    for (const T* pixel : list) {
      if (pixel == nullptr) continue;
      peaks[count] = PeaksOf(pixel, images.pixel_step);
      highest = hn::Max(highest, peaks[count++]);
    }
    const auto largest = hn::BitCast(d, highest);
    const auto enough = Times(1 / kUneven, hn::MaxOfLanes(d, largest));
    bool even = hn::AllTrue(d, hn::Lt(largest, hn::Set(d, huge)));
    for (int i = 0; i < count; ++i)
      even &= !hn::AllFalse(d, hn::Ge(hn::BitCast(d, peaks[i]), enough));
    flags[row] |= !even;
  }
}

template <typename T>
void FromWeights(const T* weights, int64_t rows, bool flipped, const Planes<T>& planes) {
  const auto [data, plane_step, width] = planes;
  const T* first = flipped ? weights + 8 * width : weights;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < width; c += kLanesOf<T>) {
      TransformSquare<Evaluation<3>, T>(
          Cursor<const T>{first + row * 9 * width + c, flipped ? -width : width},
          Cursor<T>{data + row * width + c, plane_step});
    }
  }
}

template <typename T>
void ToWeights(T* weights, int64_t rows, const Planes<T>& planes) {
  const auto [data, plane_step, width] = planes;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t c = 0; c < width; c += kLanesOf<T>) {
      SizedTerms<3, T> terms(data + row * width + c, plane_step);
      TransformSquare<Recovery<3>, T>(terms,
                                      Denoised<T>{{weights + row * 9 * width + c, width}, terms});
    }
  }
}

template <typename T>
constexpr WinogradLoops<T> kLoops = {FromImages<Vanishing, T>,
                                     FromImages<Evaluation<4>, T>,
                                     ToOutputs<T>,
                                     FlagUneven<6, T>,
                                     FlagUneven<4, T>,
                                     FromWeights<T>,
                                     ToWeights<T>};

PerFloat<WinogradLoops> Loops() { return {kLoops<float>, kLoops<double>}; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(Loops);

PerFloat<WinogradLoops> FindWinogradLoops() { return HWY_DYNAMIC_DISPATCH(Loops)(); }

}  // namespace flatgrad::kernels
#endif
