#include "flatgrad/ops/kernels/winograd_loops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "flatgrad/ops/kernels/winograd_loops.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "flatgrad/ops/kernels/lanes-inl.h"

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

  template <class V>
  static HWY_INLINE void Apply(const V* x, V* y) {
    constexpr double kOverA = 1 / (2 * kA * kA * (kA * kA - kB * kB));
    constexpr double kOverB = 1 / (2 * kB * kB * (kB * kB - kA * kA));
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
HWY_INLINE void TransformSquare(Source source, Sink sink) {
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

template <typename T>
void ToOutputs(const TiledImages& images, T* pixels, Interval tiles, int64_t channels,
               const Planes<T>& planes) {
  HWY_ALIGN T discarded[kWinogradChannels];
  TileWalk<kWinogradTile, T> walk(images, pixels, tiles.begin, discarded);
  const int64_t step = planes.plane_step;
  const int64_t ahead = 2 * kWinogradTile * images.pixel_step;
  for (int64_t row = 0; row < tiles.size(); ++row) {
    T* list[kWinogradTile * kWinogradTile];
    walk.ListNext(list);
    const T* from = planes.From(row).data;
    int64_t c = 0;
    for (; c + kLanesOf<T> <= channels; c += kLanesOf<T>) {
      TransformSquare<Recovery<4>, T>(Cursor<const T, 128>{from + c, step},
                                      Listed<T, false>{list, ahead, c});
    }
    if (c == channels) continue;
    TransformSquare<Recovery<4>, T>(Cursor<const T, 128>{from + c, step},
                                    Listed<T, true>{list, ahead, c, channels - c});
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
      TransformSquare<Recovery<3>, T>(Cursor<const T>{data + row * width + c, plane_step},
                                      Cursor<T>{weights + row * 9 * width + c, width});
    }
  }
}

template <typename T>
constexpr WinogradLoops<T> kLoops = {FromImages<Vanishing, T>, FromImages<Evaluation<4>, T>,
                                     ToOutputs<T>, FromWeights<T>, ToWeights<T>};

const WinogradLoops<float>* FloatWinogradLoops() { return &kLoops<float>; }
const WinogradLoops<double>* DoubleWinogradLoops() { return &kLoops<double>; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(FloatWinogradLoops);
HWY_EXPORT(DoubleWinogradLoops);

template <>
const WinogradLoops<float>& FindWinogradLoops() {
  return *HWY_DYNAMIC_DISPATCH(FloatWinogradLoops)();
}

template <>
const WinogradLoops<double>& FindWinogradLoops() {
  return *HWY_DYNAMIC_DISPATCH(DoubleWinogradLoops)();
}

}  // namespace flatgrad::kernels
#endif
