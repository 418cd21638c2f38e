// The logarithm of the gamma function and its derivatives, in float64. Each steps kSteps up from
// its operand, to where Stirling's series is exact.
#include <cmath>
#include <numbers>

#include "io/exports/nodes/elements.h"
#include "io/exports/nodes/primitives.h"
#include "ops/primitives/special.h"

namespace flatgrad::exporting {
namespace {

using primitives::SpecialFunction;

constexpr int kSteps = 16;
// The numbers B2, B4 and so on.
constexpr double kBernoulli[] = {1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730};

Value Log(Value x) { return WriteElement(ops::ElementOp::kLog, {x}); }
Value Power(Value x, Value y) { return Op("Pow", {x, y}); }

// The sum of term(x + i) over the steps, which run along a new last axis.
Value OverSteps(Value x, absl::FunctionRef<Value(Value)> term) {
  const Value steps = Cast(Range(x.builder->List({kSteps})), kFloat64);
  return Op("ReduceSum", {term(Unsqueeze(x, {-1}) + steps), x.builder->List({-1})},
            {{"keepdims", 0}});
}

Value LogGammaOfPositive(Value x) {
  const Value z = x + kSteps;
  Value sum = (z - 0.5) * Log(z) - z + std::log(2 * std::numbers::pi) / 2;
  Value power = 1 / z;
  for (int k = 2; const double number : kBernoulli) {
    sum = sum + number / (k * (k - 1)) * power;
    power = power / (z * z);
    k += 2;
  }
  return sum - OverSteps(x, Log);
}

Value LogGamma(Value x) {
  const Value size = Op("Abs", {x});
  const Value direct = LogGammaOfPositive(Where(x < 0, 1 - x, x));
  const Value sine = Op("Abs", {Op("Sin", {std::numbers::pi * (x - Op("Round", {x}))})});
  return Where(Equal(size, HUGE_VAL), size,
               Where(x < 0, Log(std::numbers::pi / sine) - direct, direct));
}

// The sum of (q + i)^-(n + 1) over all i from 0. For n = 0 that diverges, and this is -digamma(q).
Value Hurwitz(Value n, Value q) {
  const Value z = q + kSteps;
  Value sum = Where(Equal(n, 0), -Log(z), Power(z, -n) / n) + Power(z, -1 - n) / 2;
  Value term = (n + 1) * Power(z, -2 - n) / 2;
  for (int k = 2; const double number : kBernoulli) {
    sum = sum + number * term;
    term = term * (n + k) * (n + (k + 1)) / ((k + 1) * (k + 2) * z * z);
    k += 2;
  }
  return sum + OverSteps(q, [&](Value each) { return Power(each, Unsqueeze(-1 - n, {-1})); });
}

// For a negative x, the terms below 0 are those of another sum, less its tail.
Value Polygamma(Value n, Value x) {
  const Value sign = Where(Equal(2 * Op("Floor", {n / 2}), n), Like(n, -1), 1);
  const Value below = sign * (Hurwitz(n, Op("Ceil", {x}) - x) - Hurwitz(n, 1 - x));
  const Value sum = Hurwitz(n, Where(x < 0, x - Op("Floor", {x}), x)) + Where(x < 0, below, 0);
  return Where(And(0 <= n, Equal(Op("Floor", {n}), n)),
               sign * Op("Exp", {LogGammaOfPositive(n + 1)}) * sum, NAN);
}

}  // namespace

Value WriteGamma(const Use& use) {
  const SpecialFunction function = use.by_trial[0]->as<primitives::Special>().function;
  if (function != SpecialFunction::kLogGamma && function != SpecialFunction::kPolygamma) return {};
  const Value x = Cast(use.operands.back(), kFloat64);
  return Cast(
      function == SpecialFunction::kLogGamma ? LogGamma(x) : Polygamma(Cast(use[0], kFloat64), x),
      use.dtype);
}

}  // namespace flatgrad::exporting
