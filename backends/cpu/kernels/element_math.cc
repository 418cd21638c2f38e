// Transcendental functions on float32 tiles.
#include <cmath>
#include <numbers>

#include "backends/cpu/kernels/element_tables.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/element_math.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/element_loops-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using D = Tag<float>;
using V = Vector<float>;
using Wide = Tag<double>;

#if HWY_NATIVE_FMA
constexpr auto kHalfPi = static_cast<float>(std::numbers::pi / 2);

// Computes in float64, where a short series is accurate enough, and rounds once.
template <auto kFunction, typename... Operands>
HWY_INLINE V InFloat64(D d, Operands... operands) {
  const Wide wide;
  const hn::Half<D> half;
  const auto lower = kFunction(wide, hn::PromoteTo(wide, hn::LowerHalf(half, operands))...);
  const auto upper = kFunction(wide, hn::PromoteTo(wide, hn::UpperHalf(half, operands))...);
  return hn::Combine(d, hn::DemoteTo(half, upper), hn::DemoteTo(half, lower));
}

// a^b = 2^(b log2 a) for a positive finite a.
HWY_INLINE Vector<double> PositivePow(Tag<double> d, Vector<double> a, Vector<double> b) {
  const Tag<uint64_t> du;
  const auto one = hn::Set(d, 1.0);
  // a = m * 2^e with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh s.
  const auto field =
      hn::ShiftRight<52>(hn::BitCast(du, hn::Mul(a, hn::Set(d, std::numbers::sqrt2))));
  const auto e =
      hn::Sub(hn::Or(hn::BitCast(d, field), hn::Set(d, 0x1p52)), hn::Set(d, 0x1p52 + 1023));
  const auto m = hn::Mul(a, hn::BitCast(d, hn::ShiftLeft<52>(hn::Sub(hn::Set(du, 2046), field))));
  const auto s = hn::Div(hn::Sub(m, one), hn::Add(m, one));
  const auto series =
      Polynomial(d, hn::Mul(s, s), 1.0, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11);
  const auto log2_a = hn::MulAdd(hn::Mul(s, hn::Set(d, 2 * std::numbers::log2e)), series, e);

  const auto t = AtLeast(AtMost(hn::Mul(b, log2_a), hn::Set(d, 200.0)), hn::Set(d, -200.0));
  const auto rounder = hn::Set(d, 0x1.8p52 + 1023);
  const auto rounded = hn::Add(t, rounder);
  const auto r = hn::Mul(hn::Sub(t, hn::Sub(rounded, rounder)), hn::Set(d, std::numbers::ln2));
  const auto exp_r = Polynomial(d, r, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720,
                                1.0 / 5040, 1.0 / 40320);
  return hn::Mul(exp_r, hn::BitCast(d, hn::ShiftLeft<52>(hn::BitCast(du, rounded))));
}

float ScalarPow(float a, float b) { return std::pow(a, b); }

HWY_INLINE V Pow(D d, V a, V b) {
  const auto power = InFloat64<PositivePow>(d, hn::Abs(a), b);

  // A negative base is easy with a whole exponent, and keeps its sign if that is odd.
  const auto whole = hn::Eq(b, hn::Floor(b));
  const auto halved = hn::Mul(b, hn::Set(d, 0.5F));
  const auto even = hn::Eq(halved, hn::Floor(halved));
  const auto sign = hn::IfThenZeroElse(even, hn::And(a, hn::SignBit(d)));
  const auto real = hn::Or(hn::Gt(a, hn::Zero(d)), hn::And(whole, hn::Lt(a, hn::Zero(d))));
  const auto easy = hn::And(real, hn::And(hn::IsFinite(a), hn::IsFinite(b)));
  return PatchHardLanes(d, easy, hn::Or(power, sign), a, b, ScalarPow);
}

// Lambert's continued fraction to its fifth term, on |r| <= pi / 4: within 1.4e-8.
HWY_INLINE Vector<double> WideTan(Wide d, Vector<double> a) {
  const auto rounder = hn::Set(d, 0x1.8p52);
  const auto rounded = hn::MulAdd(a, hn::Set(d, 2 * std::numbers::inv_pi), rounder);
  const auto quarters = hn::Sub(rounded, rounder);
  auto r = hn::NegMulAdd(quarters, hn::Set(d, std::numbers::pi / 2), a);
  r = hn::NegMulAdd(quarters, hn::Set(d, 6.123233995736766e-17), r);  // What pi / 2 lacks.
  const auto square = hn::Mul(r, r);
  const auto above = hn::Mul(r, Polynomial(d, square, 945.0, -105.0, 1.0));
  const auto below = Polynomial(d, square, 945.0, -420.0, 15.0);
  const Tag<uint64_t> du;
  const auto odd = hn::RebindMask(d, hn::TestBit(hn::BitCast(du, rounded), hn::Set(du, 1)));
  return hn::Div(hn::IfThenElse(odd, hn::Neg(below), above), hn::IfThenElse(odd, above, below));
}

float ScalarTan(float x, float /*unused*/) { return static_cast<float>(std::tan(double{x})); }

HWY_INLINE V Tan(D d, V x) {
  const auto a = hn::Abs(x);
  const auto tangent = hn::Xor(InFloat64<WideTan>(d, a), hn::And(x, hn::SignBit(d)));
  return PatchHardLanes(d, hn::Lt(a, hn::Set(d, 0x1p24F)), tangent, x, x, ScalarTan);
}

// The angle of (x, |y|), for finite ones. Past tan(pi / 8), the ratio is turned back by pi / 4.
HWY_INLINE Vector<double> WideAngle(Wide d, Vector<double> y, Vector<double> x) {
  const auto small = hn::Min(hn::Abs(x), y);
  const auto large = hn::Max(hn::Max(hn::Abs(x), y), hn::Set(d, 0x1p-200));
  const auto turned = hn::Gt(small, hn::Mul(large, hn::Set(d, std::numbers::sqrt2 - 1)));
  const auto t = hn::Div(hn::Sub(small, hn::IfThenElseZero(turned, large)),
                         hn::Add(large, hn::IfThenElseZero(turned, small)));
  const auto series = Polynomial(d, hn::Mul(t, t), 1.0, -1.0 / 3, 1.0 / 5, -1.0 / 7, 1.0 / 9,
                                 -1.0 / 11, 1.0 / 13, -1.0 / 15, 1.0 / 17);
  auto angle = hn::MulAdd(t, series, hn::IfThenElseZero(turned, hn::Set(d, std::numbers::pi / 4)));
  angle = hn::IfThenElse(hn::Gt(y, hn::Abs(x)), hn::Sub(hn::Set(d, std::numbers::pi / 2), angle),
                         angle);
  const auto left = hn::Lt(hn::CopySignToAbs(hn::Set(d, 1.0), x), hn::Zero(d));  // Or -0.
  return hn::IfThenElse(left, hn::Sub(hn::Set(d, std::numbers::pi), angle), angle);
}

float ScalarAtan2(float y, float x) { return static_cast<float>(std::atan2(double{y}, double{x})); }

HWY_INLINE V Atan2(D d, V y, V x) {
  const auto angle = hn::CopySignToAbs(InFloat64<WideAngle>(d, hn::Abs(y), x), y);
  return PatchHardLanes(d, hn::And(hn::IsFinite(x), hn::IsFinite(y)), angle, y, x, ScalarAtan2);
}

// atan a = pi / 2 - atan(1 / a). The fit is atan t on [0, 1], to 1.7e-8.
HWY_INLINE V Atan(D d, V x) {
  const auto a = hn::Abs(x);
  const auto one = hn::Set(d, 1.0F);
  const auto t = hn::Div(AtMost(a, one), AtLeast(a, one));
  const auto square = hn::Mul(t, t);
  const auto curve =
      Polynomial(d, square, -3.3333153e-01F, 1.9993769e-01F, -1.4211024e-01F, 1.0665893e-01F,
                 -7.5519934e-02F, 4.3209426e-02F, -1.636652e-02F, 2.9203598e-03F);
  const auto angle = hn::MulAdd(hn::Mul(square, t), curve, t);
  return hn::CopySignToAbs(
      hn::IfThenElse(hn::Gt(a, one), hn::Sub(hn::Set(d, kHalfPi), angle), angle), x);
}

// asin a where `near` says that a <= 1/2, and else acos a, which is 2 asin sqrt((1 - a) / 2). The
// fit is asin t on [0, 1/2], to 4.9e-9.
HWY_INLINE V SmallerArc(D d, V a, hn::Mask<D> near) {
  const auto half = hn::Set(d, 0.5F);
  const auto square = hn::IfThenElse(near, hn::Mul(a, a), hn::NegMulAdd(a, half, half));
  const auto t = hn::IfThenElse(near, a, hn::Sqrt(hn::Mul(square, hn::Set(d, 4.0F))));
  const auto curve = Polynomial(d, square, 1.6666752e-01F, 7.4953094e-02F, 4.546915e-02F,
                                2.4184778e-02F, 4.2158306e-02F);
  return hn::MulAdd(hn::Mul(square, t), curve, t);
}

HWY_INLINE V Asin(D d, V x) {
  const auto near = hn::Le(hn::Abs(x), hn::Set(d, 0.5F));
  const auto arc = SmallerArc(d, hn::Abs(x), near);
  return hn::CopySign(hn::IfThenElse(near, arc, hn::Sub(hn::Set(d, kHalfPi), arc)), x);
}

HWY_INLINE V Acos(D d, V x) {
  const auto near = hn::Le(hn::Abs(x), hn::Set(d, 0.5F));
  const auto arc = hn::CopySign(SmallerArc(d, hn::Abs(x), near), x);
  const auto far =
      hn::Add(arc, hn::IfThenElseZero(hn::Lt(x, hn::Zero(d)), hn::Set(d, 2 * kHalfPi)));
  return hn::IfThenElse(near, hn::Sub(hn::Set(d, kHalfPi), arc), far);
}

template <bool kOdd>
float ScalarHyperbolic(float x, float /*unused*/) {
  return static_cast<float>(kOdd ? std::sinh(double{x}) : std::cosh(double{x}));
}

// sinh or cosh of n ln 2 + r by the theorem of addition, with Taylor's series for r. Below 1, n is
// 0, so that nothing cancels.
template <bool kOdd>
HWY_INLINE V Hyperbolic(D d, V x) {
  const auto a = hn::Abs(x);
  const auto small = hn::Lt(a, hn::Set(d, 1.0F));
  const auto [rounded, rest] = math::Reduce(d, hn::IfThenZeroElse(small, a));
  const auto r = hn::IfThenElse(small, a, rest);
  const auto square = hn::Mul(r, r);
  const auto sinh_r =
      hn::MulAdd(hn::Mul(square, r),
                 Polynomial(d, square, 1.0F / 6, 1.0F / 120, 1.0F / 5040, 1.0F / 362880), r);
  const auto cosh_r_less_1 = hn::Mul(
      square, Polynomial(d, square, 0.5F, 1.0F / 24, 1.0F / 720, 1.0F / 40320, 1.0F / 3628800));
  const auto up = math::PowerOfTwo(d, hn::Sub(rounded, hn::Set(d, 1.0F)));
  const auto down = math::PowerOfTwo(
      d, hn::Sub(hn::Set(d, 2 * math::kRounder), hn::Add(rounded, hn::Set(d, 1.0F))));
  const auto first = kOdd ? hn::Sub(up, down) : hn::Add(up, down);
  const auto second = kOdd ? hn::Add(up, down) : hn::Sub(up, down);
  const auto size = hn::Add(first, hn::MulAdd(second, sinh_r, hn::Mul(first, cosh_r_less_1)));
  return PatchHardLanes(d, hn::Lt(a, hn::Set(d, 86.0F)), kOdd ? hn::CopySign(size, x) : size, x, x,
                        ScalarHyperbolic<kOdd>);
}

HWY_INLINE V Atanh(D d, V x) {
  return hn::Mul(hn::Sub(Log1p(d, x), Log1p(d, hn::Neg(x))), hn::Set(d, 0.5F));
}
#endif

// e / (1 + e)^2 for e = exp(-|x|), which has no difference to cancel.
HWY_INLINE V SigmoidSlope(D d, V x) {
  const auto e = Exp(d, hn::Or(x, hn::SignBit(d)));
  const auto sum = hn::Add(e, hn::Set(d, 1.0F));
  return hn::Div(e, hn::Mul(sum, sum));
}

HWY_INLINE V ChainSigmoid(D d, V upstream, V x) { return Chain(upstream, SigmoidSlope(d, x)); }

HWY_INLINE V ChainTanh(D d, V upstream, V x) {
  return Chain(upstream, hn::Mul(hn::Set(d, 4.0F), SigmoidSlope(d, hn::Add(x, x))));
}

ElementLoop MathLoop(ElementOp op) {
  using enum ElementOp;
  // clang-format off
  switch (op) {
    case kExp: return VectorLoop<float, Exp<D>, 1>();
    case kExpm1: return VectorLoop<float, Expm1<D>, 1>();
    case kLog: return VectorLoop<float, Log<D>, 1>();
    case kLog1p: return VectorLoop<float, Log1p<D>, 1>();
    case kTanh: return VectorLoop<float, Tanh<D>, 1>();
    case kSigmoid: return VectorLoop<float, Sigmoid<D>, 1>();
    case kChainTanh: return VectorLoop<float, ChainTanh, 1>();
    case kChainSigmoid: return VectorLoop<float, ChainSigmoid, 1>();
    case kErf: return VectorLoop<float, Erf<D>, 1>();
    case kErfc: return VectorLoop<float, Erfc<D>, 1>();
    case kGelu: return VectorLoop<float, Gelu<D>, 1>();
    case kGeluSlope: return VectorLoop<float, GeluSlope<D>, 1>();
    case kSin: return VectorLoop<float, Sin<D>, 1>();
    case kCos: return VectorLoop<float, Cos<D>, 1>();
#if HWY_NATIVE_FMA
    case kPow: return VectorLoop<float, Pow, 1>();
    case kTan: return VectorLoop<float, Tan, 1>();
    case kAsin: return VectorLoop<float, Asin, 1>();
    case kAcos: return VectorLoop<float, Acos, 1>();
    case kAtan: return VectorLoop<float, Atan, 1>();
    case kAtan2: return VectorLoop<float, Atan2, 1>();
    case kSinh: return VectorLoop<float, Hyperbolic<true>, 1>();
    case kCosh: return VectorLoop<float, Hyperbolic<false>, 1>();
    case kAtanh: return VectorLoop<float, Atanh, 1>();
#endif
    default: return nullptr;
  }
  // clang-format on
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(MathLoop);

ElementLoop FindMathLoop(ElementOp op, DType dtype) {
  return dtype == kFloat32 ? HWY_DYNAMIC_DISPATCH(MathLoop)(op) : nullptr;
}

}  // namespace flatgrad::kernels
#endif
