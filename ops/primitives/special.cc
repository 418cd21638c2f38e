#include "ops/primitives/special.h"

#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "base/random.h"
#include "ops/primitives/special_jet.h"

namespace flatgrad::primitives {
namespace {

using std::numbers::pi;

// A continued fraction takes about the root of its parameters in steps. Past this, it gives NaN.
constexpr int kMaxSteps = 100'000;

// The share of a sum at which its terms may stop, for a result in T.
template <typename T>
constexpr double kTolerance = sizeof(T) == 4 ? 1e-8 : 1e-16;

// B(2k) / (2k)!, of Bernoulli's numbers.
constexpr double kBernoulli[] = {1.0 / 12,
                                 -1.0 / 720,
                                 1.0 / 30240,
                                 -1.0 / 1209600,
                                 1.0 / 47900160,
                                 -691.0 / 1307674368000,
                                 1.0 / 74724249600,
                                 -3617.0 / 10670622842880000.0,
                                 43867.0 / 5109094217170944000.0,
                                 -174611.0 / 802857662698291200000.0};

double Polygamma(double n, double x);

double Exp(double x) { return std::exp(x); }
double Log(double x) { return std::log(x); }
double Log1p(double x) { return std::log1p(x); }
double Erfc(double x) { return std::erfc(x); }
double LogGamma(double x) {
  int sign = 0;  // std::lgamma would write it to a global.
  return lgamma_r(x, &sign);
}

Jet Exp(const Jet& x) {
  const double y = std::exp(ValueOf(x));
  return y == 0 ? 0 : x.Through({y, y, y, y, y});
}
Jet Log(const Jet& x) { return (x * (1 / ValueOf(x))).Through({Log(ValueOf(x)), 1, -1, 2, -6}); }
Jet Log1p(const Jet& x) {
  Jet y = Log(1 + x);
  y.parts[0] = Log1p(ValueOf(x));
  return y;
}
Jet Erfc(const Jet& x) {
  const double z = ValueOf(x);
  const double slope = -2 * std::numbers::inv_sqrtpi * std::exp(-z * z);
  return x.Through(
      {Erfc(z), slope, -2 * z * slope, (4 * z * z - 2) * slope, (12 - 8 * z * z) * z * slope});
}
Jet LogGamma(const Jet& x) {
  Jet::Derivatives f = {LogGamma(ValueOf(x))};
  for (int k = 1; k <= x.order(); ++k) f[k] = Polygamma(k - 1, ValueOf(x));
  return x.Through(f);
}

template <typename N>
N Power(const N& base, const N& exponent) {
  return Exp(exponent * Log(base));
}

// Polygamma's exponents are whole.
double Power(double base, double exponent) {
  if (!(exponent >= 1 && exponent <= 64 && exponent == static_cast<int>(exponent)))
    return Power<double>(base, exponent);
  double result = 1;
  for (int left = static_cast<int>(exponent); left > 0; left >>= 1, base *= base) {
    if ((left & 1) != 0) result *= base;
  }
  return result;
}

template <typename N>
N Polynomial(const N& x, std::initializer_list<double> rising) {
  N sum = 0;
  for (auto term = std::rbegin(rising); term != std::rend(rising); ++term) sum = sum * x + *term;
  return sum;
}

// q^s zeta(s, q), which cannot underflow: some terms, and Euler and Maclaurin's formula for the
// rest.
template <typename N>
N ScaledZeta(const N& s, double q, double tolerance) {
  const double far = ValueOf(s) + (tolerance < 1e-12 ? 9 : 2);
  N sum = 0;
  N term = 1;
  double at = q;
  for (int i = 1; at < far; ++i) {
    sum = sum + term;
    if (ValueOf(term) < 1e-30) return sum;
    at = q + i;
    term = Power(N(q / at), s);
  }
  const double inverse = 1 / at;
  N rest = at / (s - 1) + 0.5;
  N rising = s * inverse;
  for (int k = 0; k < std::ssize(kBernoulli); ++k) {
    const N next = rising * kBernoulli[k];
    rest = rest + next;
    if (Magnitude(next) < tolerance * 0.01) break;
    rising = rising * (s + (2 * k + 1)) * inverse * (s + (2 * k + 2)) * inverse;
  }
  return sum + term * rest;
}

template <typename N>
N Zeta(const N& s, double q, double tolerance) {
  if (ValueOf(s) == 1) return HUGE_VAL;
  if (!(ValueOf(s) > 1 && q >= 0)) return NAN;
  if (q == 0) return HUGE_VAL;
  if (std::isinf(q) || std::isinf(ValueOf(s))) return std::pow(q, -ValueOf(s));
  const N first = Power(N(1 / q), s);
  return ValueOf(first) == 0 ? first : first * ScaledZeta(s, q, tolerance);
}

// The quick functions move x up by kSteps, to where Stirling's series is accurate enough. They have
// no branch that depends on x, which must be moderate.
template <typename T>
constexpr int kSteps = sizeof(T) == 4 ? 5 : 12;

bool IsModerate(double x) { return x > 1e-100 && x < 1e12; }

// The sum of 1 / (x + i)^kPower over the steps, as one fraction.
template <typename T, int kPower>
double SumOverSteps(double x) {
  double above = 0;
  double below = 1;
#pragma GCC unroll 12
  for (int i = 0; i < kSteps<T>; ++i) {
    const double factor = kPower == 1 ? x + i : (x + i) * (x + i);
    above = above * factor + below;
    below *= factor;
  }
  return above / below;
}

// Horner's rule, with all the terms for float64 and four for float32.
template <typename T, size_t kCount>
inline double Series(double x, const double (&rising)[kCount]) {
  double sum = 0;
#pragma GCC unroll 8
  for (size_t i = sizeof(T) == 4 ? 4 : kCount; i > 0; --i) sum = sum * x + rising[i - 1];
  return sum;
}

template <typename T>
double QuickDigamma(double x) {
  const double inverse = 1 / (x + kSteps<T>);
  const double rest = Series<T>(inverse * inverse, {1.0 / 12, -1.0 / 120, 1.0 / 252, -1.0 / 240,
                                                    1.0 / 132, -691.0 / 32760, 1.0 / 12});
  return std::log(x + kSteps<T>) - SumOverSteps<T, 1>(x) - inverse * (0.5 + inverse * rest);
}

template <typename T>
double QuickTrigamma(double x) {
  const double inverse = 1 / (x + kSteps<T>);
  const double rest = Series<T>(inverse * inverse, {1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30,
                                                    5.0 / 66, -691.0 / 2730, 7.0 / 6});
  return SumOverSteps<T, 2>(x) + inverse * (1 + inverse * (0.5 + inverse * rest));
}

// Within 1e-12, for a normal x. It calls nothing, so that the compiler can make vectors of it.
inline double QuickLog(double x) {
  constexpr uint64_t kOne = std::bit_cast<uint64_t>(1.0);
  const auto bits = std::bit_cast<uint64_t>(x);
  const uint64_t biased = (bits + (kOne - std::bit_cast<uint64_t>(1 / std::numbers::sqrt2))) >> 52;
  const auto near_one = std::bit_cast<double>(bits + kOne - (biased << 52));
  const double exponent =
      std::bit_cast<double>(biased | std::bit_cast<uint64_t>(0x1p52)) - (0x1p52 + 1023);
  const double s = (near_one - 1) / (near_one + 1);
  return exponent * std::numbers::ln2 +
         s * Series<double>(s * s, {2, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11, 2.0 / 13});
}

// Its error is under 1e-9, which near its zeros is too much even for float32.
inline double QuickLogGamma(double x) {
  const double moved = x + kSteps<float>;
  const double inverse = 1 / moved;
  const double rest =
      Series<float>(inverse * inverse, {1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680});
  const double steps = x * (x + 1) * ((x + 2) * (x + 3)) * (x + 4);
  return (moved - 0.5) * QuickLog(moved) - moved + inverse * rest -
         QuickLog(steps * (std::numbers::inv_sqrtpi / std::numbers::sqrt2));
}

double Digamma(double x) {
  if (IsModerate(x)) return QuickDigamma<double>(x);
  if (x > 1) return std::log(x) - 0.5 / x;
  if (std::abs(x) <= 1e-100) return -1 / x;
  if (std::isnan(x) || x == std::floor(x)) return NAN;
  return Digamma(1 - x) - pi / std::tan(pi * (x - std::round(x)));
}

double Polygamma(double n, double x, double tolerance) {
  if (n == 0) return Digamma(x);
  if (!(n > 0 && n < 0x1p53) || static_cast<double>(static_cast<int64_t>(n)) != n) return NAN;
  const double s = n + 1;
  const double sign = static_cast<int64_t>(n) % 2 == 1 ? 1 : -1;
  const auto zeta = [&](double q) { return Zeta(s, q, tolerance); };
  double factorial = 1;
  for (int k = 2; k <= n && factorial < HUGE_VAL; ++k) factorial *= k;
  if (x < 0) {  // The terms below 0 are those of another sum, less its tail.
    const double part = x - std::floor(x);
    return sign * factorial * (zeta(part) + sign * (zeta(std::ceil(x) - x) - zeta(1 - x)));
  }
  const double sum = zeta(x);
  if ((sum > 1e-290 && n <= 170) || !(x > 0 && x < HUGE_VAL)) return sign * factorial * sum;
  return sign * std::exp(LogGamma(s) - s * std::log(x)) * ScaledZeta(s, x, tolerance);
}
double Polygamma(double n, double x) { return Polygamma(n, x, kTolerance<double>); }

// 1 / (first + a1 / (b1 + a2 / (b2 + ...))), where terms(i) gives ai and bi. Each step updates the
// last two numerators and denominators, scaled so that the newest denominator is 1.
template <typename N, typename Terms>
N ContinuedFraction(const N& first, double tolerance, const Terms& terms) {
  N earlier_above = 0;
  N earlier_below = 1 / first;
  N value = earlier_below;
  for (int i = 1, settled = 0; i < kMaxSteps; ++i) {
    const auto [a, b] = terms(i);
    N below = b + a * earlier_below;
    if (ValueOf(below) == 0) below = below + 1e-100;
    earlier_below = 1 / below;
    const N next = (b * value + a * earlier_above) * earlier_below;
    earlier_above = value * earlier_below;
    settled = Magnitude(next - value) > 8 * tolerance * Magnitude(next) ? 0 : settled + 1;
    value = next;
    if (settled == 2) return value;
  }
  return NAN;
}

// Temme's expansion, for a large a and an x near it, where the series would be long.
template <typename N>
N GammaNearPeak(const N& a, const N& x, double side) {
  const N gap = (x - a) / a;
  N ratio = 0;  // 2 (gap - log1p(gap)) / gap^2
  for (int k = 20; k >= 2; --k) ratio = 2.0 / k - ratio * gap;
  const N eta = gap * Power(ratio, N(0.5));
  const N first = Polynomial(eta, {-1.0 / 3, 1.0 / 12, -2.0 / 135, 1.0 / 864, 1.0 / 2835,
                                   -139.0 / 777600, 1.0 / 25515, -571.0 / 261273600});
  const N second = Polynomial(eta, {-1.0 / 540, -1.0 / 288, 1.0 / 378, -77.0 / 77760, 1.0 / 4860});
  const N third = Polynomial(eta, {25.0 / 6048, -139.0 / 51840});
  const N root = Power(a * 0.5, N(0.5));
  return 0.5 * Erfc(side * eta * root) + side * std::numbers::inv_sqrtpi / 2 *
                                             Exp(-0.5 * a * eta * eta) / root *
                                             (first + (second + third / a) / a);
}

// The tail that is small is the one that is summed.
template <typename N>
N IncompleteGamma(const N& a, double x, bool upper, double tolerance) {
  const double shape = ValueOf(a);
  if (x == 0 || std::isinf(shape)) return upper ? 1 : 0;
  if (std::isinf(x)) return upper ? 0 : 1;
  if (shape > 1e4 && std::abs(x - shape) < 0.1 * shape)
    return GammaNearPeak(a, N(x), upper ? 1 : -1);
  const N scale = Exp(a * std::log(x) - x - LogGamma(a));
  if (x > shape + 1 && x > 3) {
    const N tail = scale * ContinuedFraction(x + 1 - a, tolerance, [&](double i) {
                     return std::pair<N, N>(i * (a - i), x + 1 + 2 * i - a);
                   });
    return upper ? tail : 1 - tail;
  }
  N term = 1 / a;
  N sum = term;
  // One less the sum may be small.
  const double finer = upper ? std::max(tolerance * std::min(shape, 1.0) / 16, 1e-17) : tolerance;
  for (int i = 1; Magnitude(term) > finer * ValueOf(sum); ++i) {
    term = term * (x / (a + i));
    sum = sum + term;
  }
  return upper ? 1 - scale * sum : scale * sum;
}

template <typename N>
N LogBeta(const N& a, const N& b) {
  return LogGamma(a) + LogGamma(b) - LogGamma(a + b);
}

template <typename N>
N IncompleteBeta(N a, N b, double x, double tolerance) {
  if (x == 0 || x == 1) return x;
  const N scale = Exp(a * std::log(x) + b * std::log1p(-x) - LogBeta(a, b));
  const bool mirrored = x > (ValueOf(a) + 1) / (ValueOf(a + b) + 2);
  if (mirrored) {
    std::swap(a, b);
    x = 1 - x;
  }
  const N tail = scale / a * ContinuedFraction(N(1), tolerance, [&](int i) {
                   const double m = i >> 1;
                   const N above = i % 2 == 0 ? m * (b - m) : -1 * (a + m) * (a + b + m);
                   return std::pair<N, N>(above * x / ((a + (i - 1)) * (a + i)), 1);
                 });
  return mirrored ? 1 - tail : tail;
}

// The logarithm of base^exponent, where 0^0 is 1.
template <typename N>
N LogOfPower(const N& log_of_base, const N& exponent) {
  if (std::isfinite(ValueOf(log_of_base))) return exponent * log_of_base;
  return ValueOf(exponent) == 0 ? 0 : ValueOf(exponent) * ValueOf(log_of_base);
}

// The function, or with `slope` its derivative by the last operand. Only then may that one vary.
template <typename N>
N Evaluate(SpecialFunction function, bool slope, const N* operands, double tolerance) {
  const N& a = operands[0];
  const N& x = operands[function == SpecialFunction::kBeta ? 2 : 1];
  if (function == SpecialFunction::kZeta) return Zeta(a, ValueOf(x), tolerance);
  if (!(ValueOf(a) > 0 && ValueOf(x) >= 0)) return NAN;
  if (function == SpecialFunction::kBeta) {
    const N& b = operands[1];
    if (!(ValueOf(b) > 0 && ValueOf(x) <= 1)) return NAN;
    if (!slope) return IncompleteBeta(a, b, ValueOf(x), tolerance);
    return Exp(LogOfPower(Log(x), a - 1) + LogOfPower(Log1p(-1 * x), b - 1) - LogBeta(a, b));
  }
  const bool upper = function == SpecialFunction::kUpperGamma;
  if (!slope) return IncompleteGamma(a, ValueOf(x), upper, tolerance);
  if (std::isinf(ValueOf(x))) return 0;
  return (upper ? -1 : 1) * Exp(LogOfPower(Log(x), a - 1) - x - LogGamma(a));
}

// Gives `count` more of the small steps to x.
void Vary(Jet& x, int64_t count, unsigned& next) {
  for (; count > 0; --count, next *= 2) {
    x.parts[next] = 1;
    x.size = 2 * next;
  }
}

// The standard library's distributions draw from this.
struct CountedBits {
  using result_type = uint64_t;
  static constexpr uint64_t min() { return 0; }
  static constexpr uint64_t max() { return ~uint64_t{0}; }
  uint64_t operator()() { return RandomBits(key, count++); }

  uint64_t key;
  uint64_t count = 0;
};

double DrawGamma(double shape, CountedBits bits) {
  if (!(shape > 0 && shape < HUGE_VAL)) return shape >= 0 ? shape : NAN;
  return std::gamma_distribution<double>(shape)(bits);
}

// Small rates go by inversion, and the others by Hörmann's transformed rejection.
double DrawPoisson(double rate, CountedBits bits) {
  if (!(rate >= 0 && rate < 0x1p100)) return rate >= 0 ? rate : NAN;
  const auto unit = [&] { return static_cast<double>(bits() >> 11) * 0x1p-53; };
  if (rate < 16) {
    double count = 0;
    double share = std::exp(-rate);
    double left = unit();
    while (left > share && share > 0) {
      left -= share;
      share *= rate / ++count;
    }
    return count;
  }
  const double b = 0.931 + 2.53 * std::sqrt(rate);
  const double a = 0.02483 * b - 0.059;
  while (true) {
    const double u = unit() - 0.5;
    const double v = unit();
    const double margin = 0.5 - std::abs(u);
    const double count = std::floor((2 * a / margin + b) * u + rate + 0.43);
    if (margin >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2)) return count;
    if (count < 0 || (margin < 0.013 && v > margin)) continue;
    const double height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b);
    if (std::log(height) <= count * std::log(rate) - rate - LogGamma(count + 1)) return count;
  }
}

void FillLogGamma(const double* x, double* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) y[i] = LogGamma(x[i]);
}

void FillLogGamma(const float* x, float* y, int64_t count) {
  constexpr int64_t kGroup = 32;
  for (; count > 0; count -= kGroup, x += kGroup, y += kGroup) {
    double quick[kGroup] = {};
    std::copy_n(x, std::min(count, kGroup), quick);
    for (double& each : quick) each = QuickLogGamma(each);
    for (int64_t i = 0; i < std::min(count, kGroup); ++i) {
      const bool serves = IsModerate(x[i]) && std::abs(quick[i]) > 0.01;
      y[i] = static_cast<float>(serves ? quick[i] : LogGamma(x[i]));
    }
  }
}

template <typename T>
void FillPolygamma(const T* n, const T* x, T* y, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const bool moderate = IsModerate(x[i]);
    y[i] = static_cast<T>(moderate && n[i] == 0   ? QuickDigamma<T>(x[i])
                          : moderate && n[i] == 1 ? QuickTrigamma<T>(x[i])
                                                  : Polygamma(n[i], x[i], kTolerance<T>));
  }
}

}  // namespace

void Special::Fill(const Arrays& arrays, int64_t begin, int64_t end) const {
  if (function == SpecialFunction::kLogGamma || function == SpecialFunction::kPolygamma) {
    return VisitFloat(arrays.output_types[0].dtype, [&]<typename T>(T) {
      const T* const first = arrays.input<T>(0) + begin;
      T* const y = arrays.output<T>(0) + begin;
      if (function == SpecialFunction::kLogGamma) return FillLogGamma(first, y, end - begin);
      FillPolygamma(first, arrays.input<T>(1) + begin, y, end - begin);
    });
  }
  const size_t count = arrays.input_types.size();
  const bool narrow = arrays.output_types[0].dtype == kFloat32;
  const double tolerance = narrow ? kTolerance<float> : kTolerance<double>;
  // One derivative by the last operand has a closed form.
  const bool slope = !orders.empty() && orders.back() > 0;
  const bool varies = std::reduce(orders.begin(), orders.end()) > (slope ? 1 : 0);
  const auto one = [&](const double* x) {
    const CountedBits bits = {std::bit_cast<uint64_t>(x[1])};
    if (function == SpecialFunction::kGammaDraw) return DrawGamma(x[0], bits);
    if (function == SpecialFunction::kPoissonDraw) return DrawPoisson(x[0], bits);
    if (!varies) return Evaluate(function, slope, x, tolerance);
    Jet jets[3] = {x[0], x[1], x[2]};
    unsigned next = 1;
    for (size_t i = 0; i < count; ++i) Vary(jets[i], orders[i] - (slope && i + 1 == count), next);
    const Jet y = Evaluate(function, slope, jets, tolerance);
    return std::isfinite(ValueOf(y)) ? y.parts[next - 1] : NAN;
  };
  for (int64_t at = begin; at < end; ++at) {
    double x[3] = {};
    for (size_t i = 0; i < count; ++i)
      x[i] = narrow ? arrays.input<float>(i)[at] : arrays.input<double>(i)[at];
    const double y = one(x);
    if (narrow) {
      arrays.output<float>(0)[at] = static_cast<float>(y);
    } else {
      arrays.output<double>(0)[at] = y;
    }
  }
}

}  // namespace flatgrad::primitives
