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

// The loop over channels is plain, and the compiler gives it each target's vectors.
template <typename T>
void FindWinners(const primitives::PatchWinners& image, const Shape& shape, const T* x,
                 const int64_t* patch, int64_t* __restrict winners) {
  constexpr int64_t kAtOnce = 256;  // Channels, whose maxima stay in the first-level cache.
  T best[kAtOnce];
  for (int64_t first = 0; first < shape[1]; first += kAtOnce, winners += kAtOnce) {
    const int64_t count = std::min(kAtOnce, shape[1] - first);
    std::fill_n(best, count, -std::numeric_limits<T>::infinity());
    std::fill_n(winners, count, patch[0]);
    image.ForEachPixel(patch, shape[0], [&](int64_t pixel) {
      const T* const values = x + pixel * shape[1] + first;
      for (int64_t i = 0; i < count; ++i) {
        const bool wins = primitives::IsBelow(best[i], values[i]);
        winners[i] ^= (winners[i] ^ pixel) & -int64_t{wins};
        best[i] = wins ? values[i] : best[i];
      }
    });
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
