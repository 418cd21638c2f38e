#include "backends/cpu/kernels/bilinear.h"

#include <algorithm>

#include "base/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/bilinear.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;

// The pixel before a point along one axis, or the one after it. One outside reads pixel 0.
struct Neighbour {
  HWY_INLINE Neighbour(V point, int side, int64_t size) {
    const V before = hn::Floor(point);
    const V own = hn::Add(before, hn::Set(D(), static_cast<float>(side)));
    inside =
        hn::And(hn::Ge(own, hn::Zero(D())), hn::Lt(own, hn::Set(D(), static_cast<float>(size))));
    pixel = hn::IfThenElseZero(inside, own);
    weight = side == 1 ? hn::Sub(point, before) : hn::Sub(hn::Set(D(), 1), hn::Sub(point, before));
  }

  hn::Mask<D> inside;
  V pixel;
  V weight;
};

// `count` points of one image, whose channels' samples are `step` apart.
void SamplePoints(const Shape& shape, const float* image, int64_t count, const float* rows,
                  const float* columns, float* samples, int64_t step) {
  const D d;
  const hn::RebindToSigned<D> integers;
  const V width = hn::Set(d, static_cast<float>(shape[3]));
  for (int64_t at = 0; at < count; at += kLanesOf<float>) {
    const int64_t lanes = std::min(kLanesOf<float>, count - at);
    hn::Mask<D> inside[4];
    hn::Vec<decltype(integers)> places[4];
    V weights[4];
    for (int tap = 0; tap < 4; ++tap) {
      const Neighbour row(LoadPartial(d, rows + at, lanes), tap / 2, shape[2]);
      const Neighbour column(LoadPartial(d, columns + at, lanes), tap % 2, shape[3]);
      inside[tap] = hn::And(row.inside, column.inside);
      places[tap] = hn::ConvertTo(integers, hn::MulAdd(row.pixel, width, column.pixel));
      weights[tap] = hn::Mul(row.weight, column.weight);
    }
    for (int64_t channel = 0; channel < shape[1]; ++channel) {
      V sum = hn::Zero(d);
      for (int tap = 0; tap < 4; ++tap) {
        const V pixels = hn::GatherIndex(d, image + channel * shape[2] * shape[3], places[tap]);
        sum = hn::IfThenElse(inside[tap], hn::MulAdd(weights[tap], pixels, sum), sum);
      }
      StorePartial(sum, d, samples + channel * step + at, lanes);
    }
  }
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(SamplePoints);

void Bilinear(const Shape& shape, const float* images, int64_t count, const float* rows,
              const float* columns, float* samples, const Workers& workers) {
  constexpr int64_t kPartPoints = 512;  // Some microseconds.
  const int64_t parts = DivideRoundingUp(count, kPartPoints);
  workers.For(shape[0] * parts, [&](int64_t part, std::byte*) {
    const int64_t image = part / parts;
    const int64_t first = part % parts * kPartPoints;
    HWY_DYNAMIC_DISPATCH(SamplePoints)
    (shape, images + image * shape[1] * shape[2] * shape[3], std::min(kPartPoints, count - first),
     rows + image * count + first, columns + image * count + first,
     samples + image * shape[1] * count + first, count);
  });
}

}  // namespace flatgrad::kernels
#endif
