// The lengths that the dft splits, or turns into a convolution, against the defining sum.
#include <complex>
#include <numbers>

#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

Graph DftGraph(bool inverse) {
  GraphBuilder builder;
  builder.Output(builder.Apply("dft", {builder.Input("x")}, "y", {{"inverse", inverse}}));
  return Built(std::move(builder));
}

// x is [rows, length, 2].
Tensor DefiningSum(const Tensor& x, bool inverse) {
  using Complex = std::complex<double>;
  const int64_t length = x.shape()[1];
  const double step = (inverse ? 2 : -2) * std::numbers::pi / static_cast<double>(length);
  Tensor y = Tensor::Zeros(x.type());
  for (int64_t at = 0; at < x.size() / 2; ++at) {
    const int64_t k = at % length;
    for (int64_t j = 0; j < length; ++j) {
      y.mutable_data<Complex>()[at] +=
          x.data<Complex>()[at - k + j] * std::polar(inverse ? 1 / static_cast<double>(length) : 1,
                                                     step * static_cast<double>(j * k % length));
    }
  }
  return y;
}

TEST(Dft, AgreesWithTheDefiningSumAtCompositeAndPrimeLengths) {
  for (const int64_t length : {129, 131, 262, 400}) {
    for (const bool inverse : {false, true}) {
      const Tensor x = RandomTensor({kFloat64, {2, length, 2}}, length);
      EXPECT_TRUE(Close(RunPlan(DftGraph(inverse), {{"x", x}})[0], DefiningSum(x, inverse), 1e-10))
          << length;
    }
  }
}

// Many float32 rows go to a kernel: with each radix, halved if they are real, and inside longer
// ones.
TEST(Dft, AgreesWithItOnManyRowsAndKeepsThemApart) {
  for (const int64_t length : {16, 35, 54, 131, 400}) {
    for (const bool inverse : {false, true}) {
      Tensor x = RandomTensor({kFloat32, {19, length, 2}}, length);
      const Tensor want = DefiningSum(x.Cast(kFloat64), inverse).Cast(kFloat32);
      x.Set(x.size() - 1, NAN);
      EXPECT_TRUE(
          Close(RunPlan(DftGraph(inverse), {{"x", x}})[0].Rows(0, 18), want.Rows(0, 18), 1e-5))
          << length;
      NamedTensors fed = {{"x", RandomTensor({kFloat32, {19, length, 1}}, length)}};
      ExpectPlanMatchesReference(DftGraph(inverse), fed, 1e-5);
      ExpectPlanMatchesReference(GradientGraph(DftGraph(inverse), fed), fed, 1e-5);
    }
  }
}

TEST(Dft, HasAGradientAtThoseLengths) {
  for (const int64_t length : {131, 400}) {
    ExpectGradientsMatchDifferences(DftGraph(false),
                                    {{"x", RandomTensor({kFloat64, {1, length, 1}}, length)}});
  }
}

}  // namespace
}  // namespace flatgrad::testing
