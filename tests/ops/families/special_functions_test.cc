// The special functions obey their recurrences, across the ranges where their methods change.
#include <gtest/gtest.h>

#include <cmath>

#include "ops/language/registry.h"
#include "tests/support/checks.h"
#include "tests/support/sample.h"

namespace flatgrad::testing {
namespace {

double ValueOf(const char* op, std::initializer_list<double> operands, DType dtype = kFloat64) {
  Sample sample;
  for (const double operand : operands) sample.inputs.push_back(Tensor::Scalar(dtype, operand));
  const Case test = MakeCase(*ops::BuiltinOps().Find(op), op, sample);
  return RunReference(test.graph, test.fed)[0].DoubleAt(0);
}

TEST(SpecialFunctions, IncompleteGammaStepsByOneTermInBothTails) {
  for (const double a : {0.01, 0.7, 2.0, 35.0, 9999.5, 2e4, 1e6}) {
    for (const double deviations : {-6.0, -1.0, 0.0, 0.5, 3.0, 12.0}) {
      const double x = std::abs(a + deviations * std::sqrt(a));
      const char* const tail = x > a ? "igammac" : "igamma";
      const double step = std::abs(ValueOf(tail, {a + 1, x}) - ValueOf(tail, {a, x}));
      const auto term =
          static_cast<double>(std::exp(a * std::log(1.0L * x) - x - std::lgamma(a + 1.0L)));
      EXPECT_NEAR(step / term, 1, 1e-7) << a << " " << x;
    }
  }
}

TEST(SpecialFunctions, IncompleteBetaStepsByOneTerm) {
  for (const auto& [a, b] : {std::pair(0.05, 0.3), {3, 1}, {40, 7.5}, {900, 2000}}) {
    for (const double share : {0.8, 1.0, 1.05}) {
      const double x = share * a / (a + b);
      const double term = std::exp(a * std::log(x) + b * std::log1p(-x) + std::lgamma(a + b) -
                                   std::lgamma(a + 1) - std::lgamma(b));
      EXPECT_NEAR((ValueOf("betainc", {a, b, x}) - ValueOf("betainc", {a + 1, b, x})) / term, 1,
                  1e-8);
    }
  }
}

TEST(SpecialFunctions, ZetaAndPolygammaStepByOneTerm) {
  for (const double x : {1e-3, 0.9, 7.5, 11.5, 300.0, -0.25, -40.75}) {
    for (const double n : {0, 1, 2, 5}) {
      const double step = ValueOf("polygamma", {n, x}) - ValueOf("polygamma", {n, x + 1});
      EXPECT_NEAR(step, std::tgamma(n + 1) * std::pow(-x, -n - 1),
                  1e-12 * std::abs(ValueOf("polygamma", {n, x})));
    }
    for (const double s : {1.01, 2.5, 60.0}) {
      if (x < 0) continue;
      const double step = ValueOf("zeta", {s, x}) - ValueOf("zeta", {s, x + 1});
      EXPECT_NEAR(step * std::pow(x, s), 1, 1e-9) << s << " " << x;
    }
  }
}

TEST(SpecialFunctions, Float32IsAsAccurateAsItCanBe) {
  for (const float x :
       {1e-30F, 0.01F, 0.97F, 1.001F, 1.6F, 2.03F, 4.9F, 700.F, 1e11F, 1e20F, -3.3F}) {
    EXPECT_FLOAT_EQ(ValueOf("lgamma", {x}, kFloat32), std::lgamma(double{x})) << x;
    EXPECT_FLOAT_EQ(ValueOf("digamma", {x}, kFloat32), ValueOf("digamma", {x})) << x;
    EXPECT_FLOAT_EQ(ValueOf("polygamma", {1, x + 1}, kFloat32), ValueOf("polygamma", {1, x + 1}))
        << x;
  }
}

}  // namespace
}  // namespace flatgrad::testing
