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

#if HWY_NATIVE_FMA
// a^b = 2^(b log2 a) for a positive finite a. In float64, Taylor series are accurate enough.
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

HWY_INLINE Vector<float> Pow(D d, Vector<float> a, Vector<float> b) {
  const Tag<double> wide;
  const hn::Half<D> half;
  const auto size = hn::Abs(a);
  const auto lower = PositivePow(wide, hn::PromoteTo(wide, hn::LowerHalf(half, size)),
                                 hn::PromoteTo(wide, hn::LowerHalf(half, b)));
  const auto upper = PositivePow(wide, hn::PromoteTo(wide, hn::UpperHalf(half, size)),
                                 hn::PromoteTo(wide, hn::UpperHalf(half, b)));
  const auto power = hn::Combine(d, hn::DemoteTo(half, upper), hn::DemoteTo(half, lower));

  // A negative base is easy with a whole exponent, and keeps its sign if that is odd.
  const auto whole = hn::Eq(b, hn::Floor(b));
  const auto halved = hn::Mul(b, hn::Set(d, 0.5F));
  const auto even = hn::Eq(halved, hn::Floor(halved));
  const auto sign = hn::IfThenZeroElse(even, hn::And(a, hn::SignBit(d)));
  const auto real = hn::Or(hn::Gt(a, hn::Zero(d)), hn::And(whole, hn::Lt(a, hn::Zero(d))));
  const auto easy = hn::And(real, hn::And(hn::IsFinite(a), hn::IsFinite(b)));
  return PatchHardLanes(d, easy, hn::Or(power, sign), a, b, ScalarPow);
}
#endif

// e / (1 + e)^2 for e = exp(-|x|), which has no difference to cancel.
HWY_INLINE Vector<float> SigmoidSlope(D d, Vector<float> x) {
  const auto e = Exp(d, hn::Or(x, hn::SignBit(d)));
  const auto sum = hn::Add(e, hn::Set(d, 1.0F));
  return hn::Div(e, hn::Mul(sum, sum));
}

HWY_INLINE Vector<float> ChainSigmoid(D d, Vector<float> upstream, Vector<float> x) {
  return Chain(upstream, SigmoidSlope(d, x));
}

HWY_INLINE Vector<float> ChainTanh(D d, Vector<float> upstream, Vector<float> x) {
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
