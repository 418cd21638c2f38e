// Conversions between dtypes. Those to and from float32, and between integers, are compiled for
// each target; the rare rest share one portable loop each.
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "backends/cpu/kernels/element_tables.h"
#include "graph/scalar.h"
#include "graph/trimming.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/element_casts.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/element_loops-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

template <typename To, typename From>
To Convert(From value) {
  return ConvertScalar<To>(value);
}

template <typename From>
uint8_t IsNonZero(From value) {
  return value != 0;
}

float FromBFloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// Highway's own conversion truncates.
uint16_t ToBFloat16(uint32_t bits) {
  const uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1);
  const bool nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<uint16_t>((nan ? (bits & 0x80000000U) | 0x7FC00000U : rounded) >> 16);
}

#if HWY_NATIVE_FMA  // These targets convert float16 in hardware; the portable one truncates.
using Halves = hn::Rebind<hwy::float16_t, Tag<float>>;

HWY_INLINE void FromFloat16Row(int64_t columns, float* out, const hwy::float16_t* in) {
  for (int64_t i = 0; i < columns; i += kLanesOf<float>) {
    hn::StoreU(hn::PromoteTo(Tag<float>(), hn::LoadU(Halves(), in + i)), Tag<float>(), out + i);
  }
}

HWY_INLINE void ToFloat16Row(int64_t columns, hwy::float16_t* out, const float* in) {
  for (int64_t i = 0; i < columns; i += kLanesOf<float>) {
    hn::StoreU(hn::DemoteTo(Halves(), hn::LoadU(Tag<float>(), in + i)), Halves(), out + i);
  }
}

// For int32 and narrower. Both ConvertTo and DemoteTo saturate.
template <typename To>
HWY_INLINE void TruncateRow(int64_t columns, To* out, const float* in) {
  const hn::Rebind<To, Tag<float>> narrow;
  for (int64_t i = 0; i < columns; i += kLanesOf<float>) {
    const auto x = hn::LoadU(Tag<float>(), in + i);
    const auto whole = hn::ConvertTo(Tag<int32_t>(), hn::IfThenZeroElse(hn::IsNaN(x), x));
    if constexpr (sizeof(To) == 4) {
      hn::StoreU(whole, narrow, out + i);
    } else {
      const auto capped = hn::Min(whole, hn::Set(Tag<int32_t>(), std::numeric_limits<To>::max()));
      hn::StoreU(hn::DemoteTo(narrow, capped), narrow, out + i);
    }
  }
}
#endif

// The compiler's own loop would take a whole vector of bytes at a time, and narrow rows one by one.
template <typename From>
HWY_INLINE void FromBytesRow(int64_t columns, float* out, const From* in) {
  for (int64_t i = 0; i < columns; i += kLanesOf<float>) {
    const auto bytes = hn::LoadU(hn::Rebind<From, Tag<float>>(), in + i);
    hn::StoreU(hn::ConvertTo(Tag<float>(), hn::PromoteTo(Tag<int32_t>(), bytes)), Tag<float>(),
               out + i);
  }
}

template <typename To, typename From>
To ThroughInt32(From value) {
  return static_cast<To>(static_cast<int32_t>(value));
}

uint32_t PastInt32(float x) { return (std::bit_cast<uint32_t>(x) & 0x7FFFFFFFU) >= 0x4F000000U; }
uint64_t PastInt32(int64_t x) { return (static_cast<uint64_t>(x) + 0x80000000U) >> 32; }

// Between float32 and int64, which AVX2 cannot do in vectors unless the values fit int32.
template <typename To, typename From>
HWY_INLINE void Int64Row(int64_t columns, To* out, const From* in) {
  decltype(PastInt32(*in)) past = 0;
  for (int64_t i = 0; i < (columns & -kLanesOf<float>); ++i) past |= PastInt32(in[i]);
  if (past == 0) return PlainRow<ThroughInt32<To, From>>(columns, out, in);
  PlainRow<Convert<To, From>>(columns, out, in);
}

template <typename To>
constexpr ElementLoop FromFloat32Loop() {
#if HWY_NATIVE_FMA
  if constexpr (std::is_same_v<To, Float16>) return RowLoop<ToFloat16Row>;
  if constexpr (std::is_same_v<To, int32_t> || (std::is_integral_v<To> && sizeof(To) < 4)) {
    return RowLoop<TruncateRow<To>>;
  }
#endif
  if constexpr (std::is_same_v<To, BFloat16>) return PlainLoop<ToBFloat16>();
  if constexpr (std::is_same_v<To, int64_t>) return RowLoop<Int64Row<To, float>>;
  if constexpr (std::is_same_v<To, double>) return PlainLoop<Convert<To, float>>();
  return nullptr;
}

template <typename From>
constexpr ElementLoop ToFloat32Loop() {
#if HWY_NATIVE_FMA
  if constexpr (std::is_same_v<From, Float16>) return RowLoop<FromFloat16Row>;
#endif
  if constexpr (std::is_same_v<From, BFloat16>) {
    return PlainLoop<FromBFloat16>();
  } else if constexpr (std::is_same_v<From, int64_t>) {
    return RowLoop<Int64Row<float, From>>;
  } else if constexpr (sizeof(From) == 1) {
    return RowLoop<FromBytesRow<From>>;
  } else {
    return PlainLoop<Convert<float, From>>();
  }
}

// Null for a rare pair. A bool is read as the byte it is.
template <typename To, typename From>
constexpr ElementLoop CommonLoop() {
  if constexpr (std::is_same_v<From, bool>) {
    return CommonLoop<To, uint8_t>();
  } else if constexpr (std::is_same_v<To, bool>) {
    if constexpr (kIsHalf<From>) {
      return nullptr;
    } else {
      return PlainLoop<IsNonZero<From>>();
    }
  } else if constexpr (std::is_same_v<To, From> ||
                       (std::is_integral_v<To> && std::is_integral_v<From>)) {
    // Only widening depends on the sign.
    using Out = hwy::UnsignedFromSize<sizeof(To)>;
    using In =
        std::conditional_t<(sizeof(To) > sizeof(From)), From, hwy::UnsignedFromSize<sizeof(From)>>;
    return PlainLoop<Convert<Out, In>>();
  } else if constexpr (std::is_same_v<From, float>) {
    return FromFloat32Loop<To>();
  } else if constexpr (std::is_same_v<To, float>) {
    return ToFloat32Loop<From>();
  } else {
    return nullptr;
  }
}

ElementLoop CommonCastLoop(DType from, DType to) {
  return VisitDType(from, [to]<typename From>(From) {
    return VisitDType(to, []<typename To>(To) {
      RequireKept<From>();
      RequireKept<To>();
      constexpr ElementLoop kLoop = CommonLoop<To, From>();
      return kLoop;
    });
  });
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(CommonCastLoop);

namespace {

template <typename To, typename From>
void RareCast(const Tile& out, const Tile& a, const Tile&, const Tile&, int64_t rows,
              int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    To* to = RowOf<To>(out, row);
    const From* from = RowOf<const From>(a, row);
    for (int64_t i = 0; i < columns; ++i) to[i] = ConvertScalar<To>(from[i]);
  }
}

}  // namespace

ElementLoop FindCastLoop(DType from, DType to) {
  if (const ElementLoop loop = HWY_DYNAMIC_DISPATCH(CommonCastLoop)(from, to)) return loop;
  return VisitDType(from, [to]<typename From>(From) {
    return VisitDType(to, []<typename To>(To) -> ElementLoop {
      RequireKept<From>();
      RequireKept<To>();
      if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
        return nullptr;  // Never rare.
      } else {
        return RareCast<To, std::conditional_t<std::is_same_v<From, bool>, uint8_t, From>>;
      }
    });
  });
}

}  // namespace flatgrad::kernels
#endif
