// Arithmetic on float32 and float64 tiles.
#include <cmath>

#include "backends/cpu/kernels/element_tables.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/element_floats.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/element_loops-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// NumPy's mod.
template <typename T>
T ExactFloorMod(T a, T b) {
  const T remainder = std::fmod(a, b);
  if (remainder == 0) return std::copysign(T{0}, b);
  return (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

// NumPy's floor_divide.
template <typename T>
T ExactFloorDivide(T a, T b) {
  if (b == 0) return a / b;
  const T remainder = std::fmod(a, b);
  T quotient = (a - remainder) / b;  // An integer, but for rounding.
  if (remainder != 0 && (remainder < 0) != (b < 0)) quotient -= 1;
  if (quotient == 0) return std::copysign(T{0}, a / b);
  const T whole = std::floor(quotient);
  return quotient - whole > T{0.5} ? whole + 1 : whole;
}

// clang-format off
template <typename T> T ExactTruncateMod(T a, T b) { return std::fmod(a, b); }
template <typename T> T ScalarFloor(T a) { return std::floor(a); }
template <typename T> T ScalarCeil(T a) { return std::ceil(a); }
template <typename T> T ScalarRound(T a) { return std::nearbyint(a); }
// clang-format on

template <typename T>
struct Floats {
  using D = Tag<T>;
  using V = Vector<T>;

  static HWY_INLINE V Neg(D, V a) { return hn::Neg(a); }
  static HWY_INLINE V Abs(D, V a) { return hn::Abs(a); }
  static HWY_INLINE V Floor(D, V a) { return hn::Floor(a); }
  static HWY_INLINE V Ceil(D, V a) { return hn::Ceil(a); }
  static HWY_INLINE V Round(D, V a) { return hn::Round(a); }
  static HWY_INLINE V Sqrt(D, V a) { return hn::Sqrt(a); }
  static HWY_INLINE V Add(D, V a, V b) { return hn::Add(a, b); }
  static HWY_INLINE V Subtract(D, V a, V b) { return hn::Sub(a, b); }
  static HWY_INLINE V Multiply(D, V a, V b) { return hn::Mul(a, b); }
  static HWY_INLINE V Divide(D, V a, V b) { return hn::Div(a, b); }
  static HWY_INLINE V Maximum(D, V a, V b) { return MaxOrNaN(a, b); }
  static HWY_INLINE V Minimum(D, V a, V b) { return MinOrNaN(a, b); }
  static HWY_INLINE V ChainAny(D, V a, V b) { return Chain(a, b); }
  static HWY_INLINE V MulAdd(D, V a, V b, V c) { return hn::MulAdd(a, b, c); }

  static HWY_INLINE V Sign(D d, V a) {
    const V unit = hn::IfThenElse(hn::IsNaN(a), a, hn::CopySignToAbs(hn::Set(d, 1), a));
    return hn::IfThenZeroElse(hn::Eq(a, hn::Zero(d)), unit);
  }
  static HWY_INLINE V SquaredDifference(D, V a, V b) {
    const V difference = hn::Sub(a, b);
    return hn::Mul(difference, difference);
  }
  static HWY_INLINE V PassIfGreater(D, V a, V b, V c) {
    return hn::IfThenElseZero(hn::Gt(a, b), c);
  }
  static HWY_INLINE V ShareOfWinner(D d, V a, V b, V c) {
    const V half = hn::Mul(c, hn::Set(d, T{0.5}));
    return hn::IfThenZeroElse(hn::Lt(a, b), hn::IfThenElse(hn::Eq(a, b), half, c));
  }
  static HWY_INLINE V MovingAverage(D d, V a, V b, V c) {
    constexpr T kSmallest = static_cast<T>(sizeof(T) == 4 ? 0x1p-100 : 0x1p-900);
    const V average = hn::MulAdd(c, hn::Sub(b, a), a);
    return hn::IfThenZeroElse(hn::Lt(hn::Abs(average), hn::Set(d, kSmallest)), average);
  }

  struct Division {
    V quotient;
    hn::Mask<D> easy;
  };

  // The floor of the rounded quotient is the true floor or one more, and the sign of the fused
  // remainder tells which. Huge quotients, infinities, NaN and zero divisors are not easy.
  static HWY_INLINE Division DivideDown(D d, V a, V b) {
    // Up to here, the roundings in NumPy's own quotient cannot move it off the true floor.
    constexpr T kLimit = static_cast<T>(sizeof(T) == 4 ? 0x1p21 : 0x1p50);
    const V guess = hn::Floor(hn::Div(a, b));
    const V remainder = hn::NegMulAdd(guess, b, a);
    const auto overshot = hn::Lt(hn::Xor(remainder, hn::And(b, hn::SignBit(d))), hn::Zero(d));
    return {hn::Sub(guess, hn::IfThenElseZero(overshot, hn::Set(d, 1))),
            hn::AndNot(hn::IsNaN(remainder), hn::Lt(hn::Abs(guess), hn::Set(d, kLimit)))};
  }
  static HWY_INLINE V FloorDivide(D d, V a, V b) {
    const auto [quotient, easy] = DivideDown(d, a, b);
    return PatchHardLanes(d, easy, quotient, a, b, ExactFloorDivide<T>);
  }
  static HWY_INLINE V FloorMod(D d, V a, V b) {
    const auto [quotient, easy] = DivideDown(d, a, b);
    const V remainder = hn::CopySign(hn::NegMulAdd(quotient, b, a), b);
    return PatchHardLanes(d, easy, remainder, a, b, ExactFloorMod<T>);
  }
  static HWY_INLINE V TruncateMod(D d, V a, V b) {
    const auto [quotient, easy] = DivideDown(d, hn::Abs(a), hn::Abs(b));
    const V remainder = hn::CopySign(hn::NegMulAdd(quotient, hn::Abs(b), hn::Abs(a)), a);
    return PatchHardLanes(d, easy, remainder, a, b, ExactTruncateMod<T>);
  }

  static ElementLoop Find(ElementOp op) {
    using enum ElementOp;
    // clang-format off
    switch (op) {
      case kNeg: return VectorLoop<T, Neg>();
      case kAbs: return VectorLoop<T, Abs>();
      case kSign: return VectorLoop<T, Sign>();
      case kSqrt: return VectorLoop<T, Sqrt, 1>();
      case kAdd: return VectorLoop<T, Add>();
      case kSubtract: return VectorLoop<T, Subtract>();
      case kMultiply: return VectorLoop<T, Multiply>();
      case kDivide: return VectorLoop<T, Divide, 1>();
      case kMaximum: return VectorLoop<T, Maximum>();
      case kMinimum: return VectorLoop<T, Minimum>();
      case kSquaredDifference: return VectorLoop<T, SquaredDifference>();
      case kChain: return VectorLoop<T, ChainAny>();
      case kPassIfGreater: return VectorLoop<T, PassIfGreater>();
      case kShareOfWinner: return VectorLoop<T, ShareOfWinner>();
      case kMulAdd: return VectorLoop<T, MulAdd>();
      case kMovingAverage: return VectorLoop<T, MovingAverage>();
#if HWY_NATIVE_FMA
      case kFloor: return VectorLoop<T, Floor>();
      case kCeil: return VectorLoop<T, Ceil>();
      case kRound: return VectorLoop<T, Round>();
      case kFloorDivide: return VectorLoop<T, FloorDivide, 1>();
      case kFloorMod: return VectorLoop<T, FloorMod, 1>();
      case kTruncateMod: return VectorLoop<T, TruncateMod, 1>();
#else  // The portable target has no exact remainder, and rounds the float below 0.5 up to 1.
      case kFloor: return PlainLoop<ScalarFloor<T>>();
      case kCeil: return PlainLoop<ScalarCeil<T>>();
      case kRound: return PlainLoop<ScalarRound<T>>();
      case kFloorDivide: return PlainLoop<ExactFloorDivide<T>>();
      case kFloorMod: return PlainLoop<ExactFloorMod<T>>();
      case kTruncateMod: return PlainLoop<ExactTruncateMod<T>>();
#endif
      default: return nullptr;
    }
    // clang-format on
  }
};

ElementLoop FloatLoop(ElementOp op, DType dtype) {
  if (dtype == kFloat32) return Floats<float>::Find(op);
  return dtype == kFloat64 ? Floats<double>::Find(op) : nullptr;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(FloatLoop);

ElementLoop FindFloatLoop(ElementOp op, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(FloatLoop)(op, dtype);
}

}  // namespace flatgrad::kernels
#endif
