#include "backends/cpu/kernels/patch_winners.h"

#include <algorithm>

#include "base/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/patch_winners.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// A lane counts pixels from the patch's first, in an integer as wide as T.
template <typename T>
void FindWinners(const primitives::PatchWinners& image, const Shape& shape, const T* x,
                 const int64_t* patch, int64_t* winners) {
  const hn::ScalableTag<T> d;
  const hn::RebindToSigned<decltype(d)> integers;
  using Count = hn::TFromD<decltype(integers)>;
  const int64_t channels = shape[1];
  image.RequireInside(patch, shape[0]);
  for (int64_t first = 0; first < channels; first += kLanesOf<T>) {
    const int64_t lanes = std::min(kLanesOf<T>, channels - first);
    auto best = hn::Set(d, -std::numeric_limits<T>::infinity());
    auto place = hn::Zero(integers);
    for (int64_t row = 0; row < patch[1]; ++row) {
      for (int64_t pixel = row * image.width; pixel < row * image.width + patch[2]; ++pixel) {
        const auto value = LoadPartial(d, x + (patch[0] + pixel) * channels + first, lanes);
        const auto stays = hn::Or(hn::Le(value, best), hn::IsNaN(best));
        best = hn::IfThenElse(stays, best, value);
        place = hn::IfThenElse(hn::RebindMask(integers, stays), place,
                               hn::Set(integers, static_cast<Count>(pixel)));
      }
    }
    HWY_ALIGN Count places[kLanesOf<T>];
    hn::Store(place, integers, places);
    for (int64_t i = 0; i < lanes; ++i) winners[first + i] = patch[0] + places[i];
  }
}

void WinnersOfOnePatch(const primitives::PatchWinners& image, const TensorType& type,
                       const std::byte* x, const int64_t* patch, int64_t* winners) {
  primitives::VisitFloat(type.dtype, [&]<typename T>(T) {
    FindWinners(image, type.shape, reinterpret_cast<const T*>(x), patch, winners);
  });
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(WinnersOfOnePatch);

void PatchWinners(const primitives::PatchWinners& image, const TensorType& type, const std::byte* x,
                  const int64_t* patches, int64_t count, int64_t* winners, const Workers& workers) {
  constexpr int64_t kPartWinners = 2048;  // Some microseconds.
  const int64_t channels = type.shape[1];
  workers.ForRanges(count, DivideRoundingUp(kPartWinners, channels),
                    [&](int64_t begin, int64_t end, std::byte*) {
                      for (int64_t i = begin; i < end; ++i) {
                        HWY_DYNAMIC_DISPATCH(WinnersOfOnePatch)
                        (image, type, x, patches + 3 * i, winners + i * channels);
                      }
                    });
}

}  // namespace flatgrad::kernels
#endif
