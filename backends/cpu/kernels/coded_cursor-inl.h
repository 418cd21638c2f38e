// Walks down the strips of a coded matrix, for the loops that decode it or multiply by it.

#if defined(FLATGRAD_CODED_CURSOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_CODED_CURSOR_INL_H_
#undef FLATGRAD_CODED_CURSOR_INL_H_
#else
#define FLATGRAD_CODED_CURSOR_INL_H_
#endif

#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/coded_matrix.h"
#include "backends/cpu/kernels/gemm_pack-inl.h"
#include "graph/scalar.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

inline constexpr int64_t kLanes = kLanesOf<float>;
inline constexpr int64_t kStrip = Coding::kStripColumns;
inline constexpr int64_t kPanel = kPanelColumns<float>;
inline constexpr int64_t kWordRowBytes = kStrip * 4;
// The tile for one row, which is as fast as memory. A Zen 3 core reads four strips side by side a
// third faster than one.
inline constexpr int kRowVectors = kPanel < kStrip ? kTileVectors : 4 * kStrip / kLanes;

// How many vectors the next tile takes of so many columns, if it may take `most`.
constexpr int NextTileVectors(int64_t columns, int most) {
  return columns >= most * kLanes ? most : columns >= kPanel ? kTileVectors : 1;
}

template <DType kDType>
HWY_INLINE Vector LoadHalves(const uint16_t* from) {
  if constexpr (kDType == kBFloat16) {
    const auto halves = hn::LoadU(hn::Rebind<uint16_t, Floats>(), from);
    return hn::BitCast(Floats(),
                       hn::ShiftLeft<16>(hn::PromoteTo(hn::ScalableTag<int32_t>(), halves)));
  } else if constexpr (!HWY_NATIVE_FMA) {  // The portable target's conversion knows no infinity.
    HWY_ALIGN float lanes[kLanes];
    for (int i = 0; i < kLanes; ++i)
      lanes[i] = ConvertScalar<float>(std::bit_cast<Float16>(from[i]));
    return hn::Load(Floats(), lanes);
  } else {
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
    return hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<hwy::float16_t, Floats>(), halves));
  }
}

// Where each of some vectors of columns has its part of a strip's row.
template <int kVectors>
struct Cursor {
  static constexpr int kStrips = std::max<int>(kVectors * kLanes / kStrip, 1);
  // How far ahead each strip is fetched. The hardware does not look across pages.
  static constexpr int64_t kAheadBytes = 1536;

  HWY_INLINE Cursor(const CodedBlock& b, int64_t column, int64_t offset)
      : strip_bytes(b.coding.StripBytes()),
        lane(kVectors * kLanes < kStrip ? column % kStrip : 0),
        end(b.coded + (column / kStrip + 1) * strip_bytes),
        at(end - strip_bytes + offset) {}

  template <typename T>
  HWY_INLINE const T* Of(int v, int64_t offset = 0) const {
    return reinterpret_cast<const T*>(at + offset + v * kLanes / kStrip * strip_bytes) + lane +
           v * kLanes % kStrip;
  }
  // Of a row of scales or zero points.
  HWY_INLINE Vector Factors(DType dtype, int v, int64_t offset) const {
    if (dtype == kFloat32) return hn::LoadU(Floats(), Of<float>(v, offset));
    return dtype == kBFloat16 ? LoadHalves<kBFloat16>(Of<uint16_t>(v, offset))
                              : LoadHalves<kFloat16>(Of<uint16_t>(v, offset));
  }
  // Past the end of these strips come the next ones.
  HWY_INLINE void Prefetch(int64_t offset = 0) const {
    const std::byte* ahead = at + offset + kAheadBytes;
    if (kStrips > 1 && ahead >= end) ahead += (kStrips - 1) * strip_bytes;
    FLATGRAD_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) __builtin_prefetch(ahead + strip * strip_bytes);
  }

  int64_t strip_bytes;
  int64_t lane;          // Of the first vector, within its strip.
  const std::byte* end;  // Of the first strip.
  const std::byte* at;
};

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
