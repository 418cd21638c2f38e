// What each op of element_op.h means, for one element. The reference loops include this file, and
// the GPU's kernels are compiled with its text, so it names no header and keeps to what both
// languages have. Whoever includes it defines FLATGRAD_FORMULA, which marks a function, and brings
// libm's names into scope.
//
// The operands are a, b and c, of type T, and `bits` is the width of their dtype.

template <typename T>
FLATGRAD_FORMULA T ChainOf(T upstream, T slope) {
  return upstream == 0 ? 0 : upstream * slope;
}

template <typename T>
FLATGRAD_FORMULA T Squared(T x) {
  return x * x;
}

template <typename T>
FLATGRAD_FORMULA T NormalCdf(T x) {
  return erfc(x * T(-0.70710678118654752440)) / 2;
}

template <typename T>
FLATGRAD_FORMULA T NormalDensity(T x) {
  return exp(x * x / -2) * T(0.39894228040143267794);
}

// The slope of the sigmoid, from the side on which nothing overflows.
template <typename T>
FLATGRAD_FORMULA T SigmoidSlope(T x) {
  const T small = exp(-fabs(x));
  return small / Squared(1 + small);
}

template <typename T>
FLATGRAD_FORMULA T FloorMod(T a, T b) {
  const T rest = fmod(a, b);
  if (rest == 0) return copysign(T(0), b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename T>
FLATGRAD_FORMULA T FloorDivide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  const T truncated = nearbyint((a - rest) / b);
  return rest != 0 && (rest < 0) != (b < 0) ? truncated - 1 : truncated;
}

template <typename T>
FLATGRAD_FORMULA T ZeroIfTiny(T x, int bits) {
  return fabs(x) < T(bits == 32 ? 0x1p-100 : 0x1p-900) ? 0 : x;
}

// clang-format off
#define FLATGRAD_FLOAT_FORMULAS(X) \
  X(kNeg, -a) \
  X(kAbs, fabs(a)) \
  X(kSign, a > 0 ? 1 : a < 0 ? -1 : a) \
  X(kFloor, floor(a)) \
  X(kCeil, ceil(a)) \
  X(kRound, nearbyint(a)) \
  X(kSqrt, sqrt(a)) \
  X(kExp, exp(a)) \
  X(kExpm1, expm1(a)) \
  X(kLog, log(a)) \
  X(kLog1p, log1p(a)) \
  X(kTanh, tanh(a)) \
  X(kSigmoid, 1 / (1 + exp(-a))) \
  X(kErf, erf(a)) \
  X(kErfc, erfc(a)) \
  X(kGelu, a * NormalCdf(a)) \
  X(kGeluSlope, NormalCdf(a) + ChainOf(NormalDensity(a), a)) \
  X(kSin, sin(a)) \
  X(kCos, cos(a)) \
  X(kTan, tan(a)) \
  X(kAsin, asin(a)) \
  X(kAcos, acos(a)) \
  X(kAtan, atan(a)) \
  X(kSinh, sinh(a)) \
  X(kCosh, cosh(a)) \
  X(kAsinh, asinh(a)) \
  X(kAcosh, acosh(a)) \
  X(kAtanh, atanh(a)) \
  X(kAdd, a + b) \
  X(kSubtract, a - b) \
  X(kMultiply, a * b) \
  X(kDivide, a / b) \
  X(kFloorDivide, FloorDivide(a, b)) \
  X(kFloorMod, FloorMod(a, b)) \
  X(kTruncateMod, fmod(a, b)) \
  X(kPow, pow(a, b)) \
  X(kSquaredDifference, Squared(a - b)) \
  X(kAtan2, atan2(a, b)) \
  X(kChain, ChainOf(a, b)) \
  X(kChainTanh, ChainOf(a, 4 * SigmoidSlope(2 * b))) \
  X(kChainSigmoid, ChainOf(a, SigmoidSlope(b))) \
  X(kShareOfWinner, a < b ? 0 : a == b ? c / 2 : c) \
  X(kMulAdd, fma(a, b, c)) \
  X(kMovingAverage, ZeroIfTiny(a + c * (b - a), bits))

// For floats and integers alike.
#define FLATGRAD_ORDER_FORMULAS(X) \
  X(kMaximum, a > b || a != a ? a : b) \
  X(kMinimum, a < b || a != a ? a : b) \
  X(kEqual, a == b) \
  X(kNotEqual, a != b) \
  X(kLess, a < b) \
  X(kLessEqual, a <= b) \
  X(kSelect, a != 0 ? b : c) \
  X(kPassIfGreater, a > b ? c : 0)
// clang-format on

// An integer's T is 64 bits wide, and has a sign unless the dtype is uint64. Results are right in
// their low bits. A divisor of 0 gives 0, and the caller refuses it.
using Wrapped = unsigned long long;  // NOLINT(google-runtime-int): CUDA C has no uint64_t.

template <typename T>
FLATGRAD_FORMULA bool IsNegative(T x) {
  return T(-1) < T(1) && x >> 63 != 0;
}

template <typename T>
FLATGRAD_FORMULA Wrapped Quotient(T a, T b, bool floored) {
  if (b == 0) return 0;
  if (IsNegative(b) && b == T(-1)) return 0 - Wrapped(a);
  return Wrapped(a / b) - (floored && a % b != 0 && IsNegative(a) != IsNegative(b) ? 1 : 0);
}

template <typename T>
FLATGRAD_FORMULA Wrapped Power(T base, T exponent) {
  if (IsNegative(exponent) && base != 1 && base != T(-1)) return 0;
  Wrapped result = 1;
  for (Wrapped square = base, left = exponent; left != 0; left >>= 1, square *= square) {
    if ((left & 1) != 0) result *= square;
  }
  return result;
}

// clang-format off
#define FLATGRAD_INTEGER_FORMULAS(X) \
  X(kNeg, 0 - Wrapped(a)) \
  X(kAbs, IsNegative(a) ? 0 - Wrapped(a) : Wrapped(a)) \
  X(kSign, IsNegative(a) ? -1 : a != 0 ? 1 : 0) \
  X(kAdd, Wrapped(a) + Wrapped(b)) \
  X(kSubtract, Wrapped(a) - Wrapped(b)) \
  X(kMultiply, Wrapped(a) * Wrapped(b)) \
  X(kDivide, Quotient(a, b, false)) \
  X(kFloorDivide, Quotient(a, b, true)) \
  X(kTruncateMod, Wrapped(a) - Wrapped(b) * Quotient(a, b, false)) \
  X(kFloorMod, Wrapped(a) - Wrapped(b) * Quotient(a, b, true)) \
  X(kPow, Power(a, b)) \
  X(kSquaredDifference, Squared(Wrapped(a) - Wrapped(b))) \
  X(kAnd, a & b) \
  X(kOr, a | b) \
  X(kXor, a ^ b) \
  X(kShiftLeft, Wrapped(b) >= Wrapped(bits) ? 0 : Wrapped(a) << b) \
  X(kShiftRight, Wrapped(b) < Wrapped(bits) ? a >> b : IsNegative(a) ? T(-1) : 0)
// clang-format on
