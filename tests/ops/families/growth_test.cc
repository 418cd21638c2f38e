// Ops that take another way when their operands are large, so that memory follows the data.
#include <cmath>

#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

Graph OneNode(const char* op, const NamedTensors& fed, const Attrs& attrs) {
  GraphBuilder builder;
  std::vector<absl::string_view> inputs;
  for (const auto& [name, tensor] : fed) {
    builder.Input(name);
    inputs.push_back(name);
  }
  builder.AddNode(op, inputs, {"y"}, attrs);
  builder.Output("y");
  return Built(std::move(builder));
}

TEST(Growth, ALongResizeKeepsARampAndSpreadsItsGradientEvenly) {
  constexpr int64_t kLength = 150'000;
  NamedTensors fed = {{"x", Tensor::FromInts({kFloat32, {kLength}}, Iota(kLength))}};
  const Graph graph = OneNode("resize", fed, {{"scales", std::vector{2.0}}, {"mode", "linear"}});
  std::vector<double> want(2 * kLength);
  for (size_t i = 0; i < want.size(); ++i) {
    want[i] = std::clamp<double>(static_cast<double>(i) / 2 - 0.25, 0, kLength - 1);
  }
  EXPECT_TRUE(RunPlan(graph, fed)[0].ToDoubles() == want);
  const Graph gradient = GradientGraph(graph, fed, /*ones=*/true);
  EXPECT_TRUE(RunPlan(gradient, fed)[0].ToDoubles() == std::vector<double>(kLength, 2));
}

TEST(Growth, SupportVectorsScoreALongTableAsTheyDoItsEnds) {
  const Tensor x = RandomTensor({kFloat32, {4500, 2}}, 1);
  NamedTensors fed = {{"a", x},
                      {"b", RandomTensor({kFloat32, {2000}}, 2)},
                      {"c", RandomTensor({kFloat32, {1}}, 3)},
                      {"d", RandomTensor({kFloat32, {4000}}, 4)}};
  const Graph graph =
      OneNode("svm_regressor", fed,
              {{"kernel_type", "RBF"}, {"kernel_params", std::vector{1.0, 0.0, 0.0}}});
  const Tensor all = RunPlan(graph, fed)[0];
  for (const int64_t first : {0, 4497}) {
    fed["a"] = x.Rows(first, 3);
    EXPECT_TRUE(Close(all.Rows(first, 3), RunReference(graph, fed)[0], 1e-4));
  }
}

TEST(Growth, ManyDrawsFollowTheSoftmax) {
  constexpr int kDraws = 40'000;
  const std::vector<double> shares = {0.1, 0, 0.6, 0.3, 0};
  std::vector<double> logits;
  for (const double share : shares) logits.push_back(std::log(share) + 50);
  const NamedTensors fed = {{"x", Tensor::FromDoubles({kFloat32, {1, 5}}, logits)}};
  const Tensor drawn = RunPlan(OneNode("multinomial", fed, {{"sample_size", kDraws}}), fed)[0];
  const std::vector<double> classes = drawn.ToDoubles();
  for (size_t each = 0; each < shares.size(); ++each) {
    const double expected = kDraws * shares[each];
    EXPECT_NEAR(std::ranges::count(classes, each), expected, 4 * std::sqrt(expected));
  }
}

}  // namespace
}  // namespace flatgrad::testing
