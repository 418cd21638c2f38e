// The loops that make and use bool tiles: comparisons and select.
#include <cstdint>
#include <type_traits>

#include "backends/cpu/kernels/element_tables.h"
#include "graph/scalar.h"
#include "graph/trimming.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/element_masks.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/element_loops-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using enum ElementOp;

template <ElementOp kOp, typename T>
uint8_t Compare(T a, T b) {
  if constexpr (kIsHalf<T>) {
    return Compare<kOp>(a.ToFloat(), b.ToFloat());
  } else {
    return kOp == kEqual ? a == b : kOp == kNotEqual ? a != b : kOp == kLess ? a < b : a <= b;
  }
}

// Highway's Ne is false for a NaN on x86, so "not equal" inverts Eq.
template <ElementOp kOp>
HWY_INLINE void CompareFloatsRow(int64_t columns, uint8_t* out, const float* a, const float* b) {
  const Tag<float> d;
  const Tag<uint32_t> du;
  const hn::Rebind<uint8_t, Tag<float>> bytes;
  const auto one = hn::Set(du, 1);
  for (int64_t i = 0; i < columns; i += kLanesOf<float>) {
    const auto x = hn::LoadU(d, a + i);
    const auto y = hn::LoadU(d, b + i);
    const auto holds = hn::RebindMask(du, kOp == kLess        ? hn::Lt(x, y)
                                          : kOp == kLessEqual ? hn::Le(x, y)
                                                              : hn::Eq(x, y));
    const auto bits =
        kOp == kNotEqual ? hn::IfThenZeroElse(holds, one) : hn::IfThenElseZero(holds, one);
    hn::StoreU(hn::U8FromU32(bits), bytes, out + i);
  }
}

template <ElementOp kOp, typename T>
constexpr ElementLoop CompareLoop() {
  if constexpr (std::is_same_v<T, float>) {
    return CheapRowLoop<CompareFloatsRow<kOp>>;
  } else if constexpr (std::is_integral_v<T> && (kOp == kEqual || kOp == kNotEqual)) {
    return PlainLoop<Compare<kOp, std::make_unsigned_t<T>>>();
  } else {
    return PlainLoop<Compare<kOp, T>>();
  }
}

template <typename Bits>
Bits Select(uint8_t condition, Bits yes, Bits no) {
  return condition != 0 ? yes : no;
}

HWY_INLINE void SelectWordsRow(int64_t columns, uint32_t* out, const uint8_t* condition,
                               const uint32_t* yes, const uint32_t* no) {
  const Tag<uint32_t> d;
  const hn::Rebind<uint8_t, Tag<uint32_t>> bytes;
  for (int64_t i = 0; i < columns; i += kLanesOf<uint32_t>) {
    const auto fails = hn::Eq(hn::PromoteTo(d, hn::LoadU(bytes, condition + i)), hn::Zero(d));
    hn::StoreU(hn::IfThenElse(fails, hn::LoadU(d, no + i), hn::LoadU(d, yes + i)), d, out + i);
  }
}

// clang-format off
ElementLoop SelectLoop(int element_bytes) {
  switch (element_bytes) {
    case 1: return PlainLoop<Select<uint8_t>>();
    case 2: return PlainLoop<Select<uint16_t>>();
    case 4: return CheapRowLoop<SelectWordsRow>;
    default: return PlainLoop<Select<uint64_t>>();
  }
}

ElementLoop MaskLoop(ElementOp op, DType dtype) {
  if (op == kSelect) return SelectLoop(SizeOf(dtype));
  return VisitDType(dtype, [op]<typename Element>(Element) -> ElementLoop {
    using T = std::conditional_t<std::is_same_v<Element, bool>, uint8_t, Element>;
    if (IsComparison(op)) RequireKept<Element>();
    switch (op) {
      case kEqual: return CompareLoop<kEqual, T>();
      case kNotEqual: return CompareLoop<kNotEqual, T>();
      case kLess: return CompareLoop<kLess, T>();
      case kLessEqual: return CompareLoop<kLessEqual, T>();
      default: return nullptr;
    }
  });
}
// clang-format on

int FloatLanes() { return kLanesOf<float>; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(MaskLoop);
HWY_EXPORT(FloatLanes);

ElementLoop FindMaskLoop(ElementOp op, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(MaskLoop)(op, dtype);
}

int ColumnMultiple() { return HWY_DYNAMIC_DISPATCH(FloatLanes)(); }

}  // namespace flatgrad::kernels
#endif
