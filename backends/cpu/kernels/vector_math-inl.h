// Transcendental functions on float32 vectors. Each is within a few units in the last place (ULP)
// of the true value, near zero and in the tails too, and follows libm at zeros, infinities and NaN.
// A lane's result never depends on the other lanes.
//
// Include this after hwy/foreach_target.h, and call Exp(d, x), not hn::Exp, which is wrong at the
// edges.
//
// The coefficients are minimax fits of the final result's relative error, by Lawson's reweighted
// least squares on 1500 Chebyshev nodes. They were rounded to float32 one at a time from the lowest
// power, refitting the rest after each. Every fit states its function, its range and its error.

#if defined(FLATGRAD_VECTOR_MATH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_VECTOR_MATH_INL_H_
#undef FLATGRAD_VECTOR_MATH_INL_H_
#else
#define FLATGRAD_VECTOR_MATH_INL_H_
#endif

#include <cmath>
#include <limits>
#include <numbers>

#include "backends/cpu/kernels/lanes-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

// first + x * (second + x * (...)).
template <class D, typename... Rest>
HWY_INLINE hn::Vec<D> Polynomial(D d, [[maybe_unused]] hn::Vec<D> x, hn::TFromD<D> first,
                                 Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return hn::Set(d, first);
  } else {
    return hn::MulAdd(Polynomial(d, x, rest...), x, hn::Set(d, first));
  }
}

namespace math {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;
// ln 2 in two parts. The first is short, so that its product with an exponent is exact.
inline constexpr float kLn2High = 0x1.62e4p-1F;
inline constexpr float kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
// Adding this rounds to an integer n, and leaves n + 127, the exponent field of 2^n, in the low
// bits.
inline constexpr float kRounder = 0x1.8p23F + 127;
inline constexpr float kNormalExpLimit = 87;  // e^x is a normal float32 for |x| up to here.

// 2^n from n + kRounder, for n in [-126, 127].
template <class D>
HWY_INLINE hn::Vec<D> PowerOfTwo(D d, hn::Vec<D> rounded) {
  return hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<D>(), rounded)));
}

// An exponent as n ln 2 + r, with |r| <= ln 2 / 2.
template <class D>
struct Reduced {
  hn::Vec<D> rounded;  // n + kRounder.
  hn::Vec<D> r;
};

template <class D>
HWY_INLINE Reduced<D> Reduce(D d, hn::Vec<D> x) {
  const auto rounded = hn::MulAdd(x, hn::Set(d, kLog2E), hn::Set(d, kRounder));
  const auto n = hn::Sub(rounded, hn::Set(d, kRounder));
  const auto high = hn::NegMulAdd(n, hn::Set(d, kLn2High), x);
  return {rounded, hn::NegMulAdd(n, hn::Set(d, kLn2Low), high)};
}

// Reduces the exponent factor * a^2, for a factor of -1 or -1/2. Rounding the square first would
// cost up to 60 ULP in the tails.
template <class D>
HWY_INLINE Reduced<D> ReduceSquare(D d, hn::Vec<D> a, float factor) {
  const auto scaled = hn::Mul(a, hn::Set(d, factor));
  const auto rounded = hn::MulAdd(hn::Mul(scaled, a), hn::Set(d, kLog2E), hn::Set(d, kRounder));
  const auto n = hn::Sub(rounded, hn::Set(d, kRounder));
  const auto whole = hn::Mul(n, hn::Set(d, -kLn2High));
#if HWY_NATIVE_FMA
  const auto high = hn::MulAdd(scaled, a, whole);
#else
  // The square of a's first 12 bits is exact.
  const auto head = hn::And(a, hn::BitCast(d, hn::Set(hn::RebindToUnsigned<D>(), 0xFFFFF000U)));
  const auto rest = hn::Mul(hn::Sub(a, head), hn::Add(a, head));
  const auto high = hn::MulAdd(rest, hn::Set(d, factor),
                               hn::MulAdd(hn::Mul(head, head), hn::Set(d, factor), whole));
#endif
  return {rounded, hn::NegMulAdd(n, hn::Set(d, kLn2Low), high)};
}

// e^r on |r| <= ln 2 / 2, to 9.2e-8.
template <class D>
HWY_INLINE hn::Vec<D> ExpNearZero(D d, hn::Vec<D> r) {
  return Polynomial(d, r, 1.0F, 9.999997e-01F, 4.9999148e-01F, 1.6667649e-01F, 4.1898157e-02F,
                    8.28962e-03F);
}

template <class D>
HWY_INLINE hn::Vec<D> NormalExp(D d, const Reduced<D>& x) {
  return hn::Mul(ExpNearZero(d, x.r), PowerOfTwo(d, x.rounded));
}

// value * 2^n in two steps, so that the result may overflow or be subnormal.
template <class D>
HWY_INLINE hn::Vec<D> ScaleWidely(D d, hn::Vec<D> value, hn::Vec<D> rounded) {
  const auto n = hn::Sub(rounded, hn::Set(d, kRounder));
  const auto half = hn::MulAdd(n, hn::Set(d, 0.5F), hn::Set(d, kRounder));
  const auto other_half = hn::Add(hn::Sub(rounded, half), hn::Set(d, kRounder));
  return hn::Mul(hn::Mul(value, PowerOfTwo(d, half)), PowerOfTwo(d, other_half));
}

// 2^(a * b) - 1, for a product within +-126. The fit is (2^f - 1) / f on |f| <= 1/2, to 1.3e-8.
template <class D>
HWY_INLINE hn::Vec<D> Exp2m1OfProduct(D d, hn::Vec<D> a, hn::Vec<D> b) {
  const auto rounded = hn::MulAdd(a, b, hn::Set(d, kRounder));
  const auto f = hn::MulAdd(a, b, hn::Sub(hn::Set(d, kRounder), rounded));
  const auto slope = Polynomial(d, f, 6.931472e-01F, 2.4022649e-01F, 5.5503674e-02F, 9.618307e-03F,
                                1.338739e-03F, 1.5383655e-04F);
  const auto scale = PowerOfTwo(d, rounded);
  return hn::MulAdd(hn::Mul(scale, f), slope, hn::Sub(scale, hn::Set(d, 1.0F)));
}

// ln(x * 2^shift) for a positive normal x. The fit is ln(1 + f) on |f| <= 1/3, to 2.6e-8.
template <class D>
HWY_INLINE hn::Vec<D> NormalLog(D d, hn::Vec<D> x, hn::Vec<D> shift) {
  const hn::RebindToUnsigned<D> du;
  const auto two_thirds = hn::Set(du, 0x3F2AAAABU);
  const auto offset = hn::Sub(hn::BitCast(du, x), two_thirds);
  const auto exponent = hn::ShiftRight<23>(hn::BitCast(hn::RebindToSigned<D>(), offset));
  const auto mantissa = hn::Add(hn::And(offset, hn::Set(du, 0x7FFFFFU)), two_thirds);
  const auto f = hn::Sub(hn::BitCast(d, mantissa), hn::Set(d, 1.0F));
  const auto curve = Polynomial(d, f, -4.9999937e-01F, 3.33332e-01F, -2.500775e-01F, 2.0011073e-01F,
                                -1.641703e-01F, 1.3997135e-01F, -1.5383598e-01F, 1.4020583e-01F);
  return hn::MulAdd(hn::Add(hn::ConvertTo(d, exponent), shift),
                    hn::Set(d, std::numbers::ln2_v<float>), hn::MulAdd(hn::Mul(f, f), curve, f));
}

// The normal distribution at a = |x|: Phi(-a) = gaussian * ratio.
template <class D>
struct NormalTail {
  hn::Vec<D> a;
  hn::Vec<D> gaussian;  // e^(-a^2 / 2), or 0 past a = 13, where products with it turn subnormal.
  hn::Vec<D> ratio;     // Fitted on [0, 13], to 2.1e-8.
};

template <class D>
HWY_INLINE NormalTail<D> NormalTailAt(D d, hn::Vec<D> x) {
  const auto limit = hn::Set(d, 13.0F);
  const auto a = AtMost(hn::Abs(x), limit);
  const auto above =
      Polynomial(d, a, 0.5F, 4.3429536e-01F, 1.8028687e-01F, 3.964367e-02F, 3.9704666e-03F);
  const auto below =
      Polynomial(d, a, 1.0F, 1.6664755F, 1.1902252F, 4.616906e-01F, 9.937983e-02F, 9.952328e-03F);
  const auto gaussian = NormalExp(d, ReduceSquare(d, a, -0.5F));
  return {a, hn::IfThenZeroElse(hn::Eq(a, limit), gaussian), hn::Div(above, below)};
}

// sin(a - turns * pi), negated if the integer in `rounded` is odd. Three parts of pi keep the
// relative error small beside a zero. The fit is sin r on |r| <= 1.58, to 6.7e-9.
template <class D>
HWY_INLINE hn::Vec<D> ShiftedSine(D d, hn::Vec<D> a, hn::Vec<D> turns, hn::Vec<D> rounded) {
  auto r = hn::NegMulAdd(turns, hn::Set(d, 0x1.921fb6p+1F), a);
  r = hn::NegMulAdd(turns, hn::Set(d, -0x1.777a5cp-24F), r);
  r = hn::NegMulAdd(turns, hn::Set(d, -0x1.ee59dap-49F), r);
  const auto square = hn::Mul(r, r);
  const auto curve =
      Polynomial(d, square, -1.666666e-01F, 8.3330665e-03F, -1.980944e-04F, 2.6051405e-06F);
  const auto sign = hn::ShiftLeft<31>(hn::BitCast(hn::RebindToUnsigned<D>(), rounded));
  return hn::Xor(hn::MulAdd(hn::Mul(square, r), curve, r), hn::BitCast(d, sign));
}

// Angles from here on go to libm. The reduction needs a fused multiply-add.
inline constexpr float kAngleLimit = HWY_NATIVE_FMA ? 0x1p15F : 0;
inline float ScalarSin(float x, float /*unused*/) { return std::sin(x); }
inline float ScalarCos(float x, float /*unused*/) { return std::cos(x); }

}  // namespace math

// e^x for x <= 0 or NaN, as softmax needs it: with no branch, and 0 below -87, so never subnormal.
template <class D>
HWY_INLINE hn::Vec<D> ExpOfNonPositive(D d, hn::Vec<D> x) {
  const auto limit = hn::Set(d, -math::kNormalExpLimit);
  return hn::IfThenZeroElse(hn::Lt(x, limit),
                            math::NormalExp(d, math::Reduce(d, AtLeast(x, limit))));
}

template <class D>
HWY_INLINE hn::Vec<D> Exp(D d, hn::Vec<D> x) {
  if (HWY_LIKELY(hn::AllTrue(d, hn::Le(hn::Abs(x), hn::Set(d, math::kNormalExpLimit))))) {
    return math::NormalExp(d, math::Reduce(d, x));
  }
  // Lanes that vanish are set aside, since an underflow is slow on some CPUs.
  const auto vanishes = hn::Lt(x, hn::Set(d, -104.0F));
  const auto reduced = math::Reduce(d, hn::IfThenZeroElse(vanishes, AtMost(x, hn::Set(d, 89.0F))));
  return hn::IfThenZeroElse(vanishes,
                            math::ScaleWidely(d, math::ExpNearZero(d, reduced.r), reduced.rounded));
}

// The fit is e^r - 1 on |r| <= ln 2 / 2, to 1.4e-8.
template <class D>
HWY_INLINE hn::Vec<D> Expm1(D d, hn::Vec<D> x) {
  const auto [rounded, r] = math::Reduce(d, AtLeast(x, hn::Set(d, -20.0F)));
  const auto curve = Polynomial(d, r, 4.9999997e-01F, 1.6666546e-01F, 4.1667435e-02F, 8.366259e-03F,
                                1.3870646e-03F);
  const auto scale = math::PowerOfTwo(d, rounded);
  const auto result = hn::CopySign(
      hn::MulAdd(scale, hn::MulAdd(hn::Mul(r, r), curve, r), hn::Sub(scale, hn::Set(d, 1.0F))), x);
  const auto huge = hn::Gt(x, hn::Set(d, math::kNormalExpLimit));
  if (HWY_LIKELY(hn::AllFalse(d, huge))) return result;
  return hn::IfThenElse(huge, Exp(d, x), result);
}

template <class D>
HWY_INLINE hn::Vec<D> Log(D d, hn::Vec<D> x) {
  const auto normal = hn::Ge(x, hn::Set(d, std::numeric_limits<float>::min()));
  const auto finite = hn::Lt(x, hn::Set(d, math::kInfinity));
  if (HWY_LIKELY(hn::AllTrue(d, hn::And(normal, finite)))) {
    return math::NormalLog(d, x, hn::Zero(d));
  }
  auto result = math::NormalLog(d, hn::IfThenElse(normal, x, hn::Mul(x, hn::Set(d, 0x1p23F))),
                                hn::IfThenZeroElse(normal, hn::Set(d, -23.0F)));
  result = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Set(d, -math::kInfinity), result);
  result = hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::NaN(d), result);
  return hn::IfThenElse(finite, result, x);
}

// ln u, for u = 1 + x as rounded, plus the first-order term of what the rounding lost.
template <class D>
HWY_INLINE hn::Vec<D> Log1p(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1.0F);
  const auto u = hn::Add(x, one);
  const auto correction = hn::Div(hn::Sub(x, hn::Sub(u, one)), u);  // NaN at -1 and infinity.
  return hn::CopySign(hn::Add(Log(d, u), hn::IfThenZeroElse(hn::IsNaN(correction), correction)), x);
}

// tanh a = e / (e + 2) with e = e^2a - 1, which never passes 1 and reaches it exactly.
template <class D>
HWY_INLINE hn::Vec<D> Tanh(D d, hn::Vec<D> x) {
  const auto a = AtMost(hn::Abs(x), hn::Set(d, 10.0F));
  const auto e = math::Exp2m1OfProduct(d, a, hn::Set(d, 2 * math::kLog2E));
  return hn::CopySignToAbs(hn::Div(e, hn::Add(e, hn::Set(d, 2.0F))), x);
}

template <class D>
HWY_INLINE hn::Vec<D> Sigmoid(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1.0F);
  const auto limit = hn::Set(d, math::kNormalExpLimit);
  const auto e = math::NormalExp(d, math::Reduce(d, hn::Neg(AtMost(x, limit))));
  const auto result = hn::Div(one, hn::Add(one, e));
  const auto tiny = hn::Lt(x, hn::Neg(limit));
  if (HWY_LIKELY(hn::AllFalse(d, tiny))) return result;
  return hn::IfThenElse(tiny, Exp(d, x), result);
}

// erf a = 1 - 2^(a * p(a)), fitted on [0, 4] to 2e-8. Past 4 it rounds to 1.
template <class D>
HWY_INLINE hn::Vec<D> Erf(D d, hn::Vec<D> x) {
  const auto a = AtMost(hn::Abs(x), hn::Set(d, 4.0F));
  const auto p =
      Polynomial(d, a, -1.627907F, -9.1844624e-01F, -1.4829734e-01F, 2.7729208e-02F, 1.984535e-05F,
                 -2.1690198e-03F, 7.742485e-04F, -1.2915223e-04F, 8.742735e-06F);
  return hn::CopySign(math::Exp2m1OfProduct(d, a, p), x);
}

// The fit is e^(a^2) erfc a on [0, 10.1], to 1.3e-8. Past that, erfc rounds to 0.
template <class D>
HWY_INLINE hn::Vec<D> Erfc(D d, hn::Vec<D> x) {
  const auto limit = hn::Set(d, 10.1F);
  const auto a = AtMost(hn::Abs(AtLeast(x, hn::Set(d, -5.0F))), limit);
  const auto above =
      Polynomial(d, a, 1.0F, 1.2364575F, 7.293519e-01F, 2.2805904e-01F, 3.2516792e-02F);
  const auto below =
      Polynomial(d, a, 1.0F, 2.364837F, 2.397778F, 1.3211251F, 4.0425068e-01F, 5.7633813e-02F);
  const auto [rounded, r] = math::ReduceSquare(d, a, -1.0F);
  const auto unscaled = hn::Mul(math::ExpNearZero(d, r), hn::Div(above, below));
  const auto tail = math::ScaleWidely(d, hn::IfThenZeroElse(hn::Eq(a, limit), unscaled), rounded);
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::Sub(hn::Set(d, 2.0F), tail), tail);
}

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|). From -13 down, where it is under 1e-37, it is -0.
template <class D>
HWY_INLINE hn::Vec<D> Gelu(D d, hn::Vec<D> x) {
  const auto [a, gaussian, ratio] = math::NormalTailAt(d, x);
  return hn::NegMulAdd(hn::Mul(a, ratio), gaussian, AtLeast(x, hn::Set(d, -0.0F)));
}

// Phi(x) + x * phi(x). Beside its zero, at -0.75, the error is a few ULP of the terms.
template <class D>
HWY_INLINE hn::Vec<D> GeluSlope(D d, hn::Vec<D> x) {
  constexpr float kPeak = static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  const auto [a, gaussian, ratio] = math::NormalTailAt(d, x);
  const auto left = hn::Mul(hn::NegMulAdd(a, hn::Set(d, kPeak), ratio), gaussian);
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), left, hn::Sub(hn::Set(d, 1.0F), left));
}

template <class D>
HWY_INLINE hn::Vec<D> Sin(D d, hn::Vec<D> x) {
  const auto a = hn::Abs(x);
  const auto rounder = hn::Set(d, 0x1.8p23F);
  const auto rounded = hn::MulAdd(a, hn::Set(d, std::numbers::inv_pi_v<float>), rounder);
  const auto sine = math::ShiftedSine(d, a, hn::Sub(rounded, rounder), rounded);
  return PatchHardLanes(d, hn::Lt(a, hn::Set(d, math::kAngleLimit)),
                        hn::Xor(sine, hn::And(x, hn::SignBit(d))), x, x, math::ScalarSin);
}

// cos a = (-1)^n sin(a - (n - 1/2) pi).
template <class D>
HWY_INLINE hn::Vec<D> Cos(D d, hn::Vec<D> x) {
  const auto a = hn::Abs(x);
  const auto half = hn::Set(d, 0.5F);
  const auto rounder = hn::Set(d, 0x1.8p23F);
  const auto shifted = hn::MulAdd(a, hn::Set(d, std::numbers::inv_pi_v<float>), half);
  const auto rounded = hn::Add(shifted, rounder);
  const auto cosine = math::ShiftedSine(d, a, hn::Sub(hn::Sub(rounded, rounder), half), rounded);
  return PatchHardLanes(d, hn::Lt(a, hn::Set(d, math::kAngleLimit)), cosine, x, x, math::ScalarCos);
}

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
