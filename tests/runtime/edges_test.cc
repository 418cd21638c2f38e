// Results that a dtype can hold, though a step of the textbook's formula cannot. The answers are
// from algebra.
#include "tests/runtime/edges.h"

#include <cmath>

#include "tests/runtime/debug/checked.h"

namespace flatgrad::testing {
namespace {

Tensor Halves(const std::vector<double>& values) { return Floats(values).Cast(kFloat16); }

// With constants of float16, so that nothing promotes.
Graph InHalves(Graph graph) {
  for (Leaf& leaf : graph.leaves) {
    if (!leaf.data) continue;
    leaf.data = leaf.data.Cast(kFloat16);
    leaf.dtype = kFloat16;
  }
  return graph;
}

TEST(Edges, SlopesKeepTheirDigitsInBothTails) {
  const double tail = std::exp(-40.0);
  for (const DType dtype : {kFloat32, kFloat64}) {
    const Tensor x = Floats({-40, 40}).Cast(dtype);
    ExpectEach(Derivative(Written("x: y = sigmoid x: y"), x, 1), {tail, tail});
    ExpectEach(Derivative(Written("x: y = sigmoid x: y"), x, 2), {tail, -tail});
    ExpectEach(Derivative(Written("x: y = softplus x: y"), x, 2), {tail, tail});
    ExpectEach(Derivative(Written("x: h = multiply x 0.5; y = tanh h: y"), x, 1),
               {2 * tail, 2 * tail});
    ExpectEach(Derivative(Written("x: z = ones_like x; y = sigmoid_cross_entropy x z: y"), x, 1),
               {-0.5, -0.5 * tail});
  }
}

TEST(Edges, SlopesDoNotSquareALargeOrTinyInput) {
  ExpectEach(Derivative(Written("x: y = asinh x: y"), Floats({-1e30, 1e30}), 1), {1e-30, 1e-30});
  ExpectEach(Derivative(Written("x: y = acosh x: y"), Floats({1e30}), 1), {1e-30});
  ExpectEach(Derivative(Written("x: y = atan2 x 1e30: y"), Floats({1e30}), 1), {0.5e-30});
  ExpectEach(Derivative(Written("x: y = atan2 x 1e-30: y"), Floats({1e-30}), 1), {0.5e30});
  for (const char* text :
       {"x: r = reciprocal x; y = multiply r 1e30: y", "x: r = divide 1 x; y = multiply r 1e30: y",
        "x: r = rsqrt x; y = multiply r 2e15: y"}) {
    ExpectEach(Derivative(Written(text), Floats({1e30}), 1), {-1e-30});
  }
}

TEST(Edges, NormsAreTheSameAtAnyScale) {
  const Attrs exact = {{"epsilon", 0.0}};
  const std::pair<const char*, Attrs> norms[] = {
      {"x: y = layer_norm x: y", exact},
      {"x: y = rms_norm x: y", exact},
      {"x: y = instance_norm x: y", exact},
      {"x: y = batch_norm x _ _ 0 1: y", {{"epsilon", 0.0}, {"training", true}}},
      {"x: y = mean_variance_norm x: y", {{"epsilon", 0.0}, {"axes", Ints{2}}}},
      {"x: y = lp_normalize x: y", {}},
      {"x: n = reduce_norm2 x; y = divide x n: y", {}}};
  for (const auto& [text, attrs] : norms) {
    SCOPED_TRACE(text);
    Graph graph = Written(text, "", {{"y", attrs}});
    graph.outputs = {graph.Append("exp", {graph.outputs[0]}, "loss")};
    const auto at = [&](double scale, int order) {
      return Derivative(graph, Floats({scale, -2 * scale, 6 * scale}).Reshaped({1, 1, 3}), order);
    };
    for (const double scale : {1e-25, 1e25}) {
      ExpectEach(at(scale, 0), at(1, 0).ToDoubles());
      std::vector<double> slopes = at(1, 1).ToDoubles();
      for (double& slope : slopes) slope /= scale;
      ExpectEach(at(scale, 1), slopes, 1e-4);
    }
  }
}

TEST(Edges, Float16DoesNotOverflowBetweenNodes) {
  const Graph graph =
      Written("x: q = multiply x x; t = transpose q; w = cast t; v = reduce_mean w; y = sqrt v: y",
              "", {{"w", {{"dtype", kFloat32}}}});
  ExpectEach(Derivative(graph, Halves({1000, 7000}).Reshaped({2, 1}), 0), {5000}, 1e-3);
  ExpectEach(Derivative(graph, Halves({1000, 7000}).Reshaped({2, 1}), 1), {0.1, 0.7}, 1e-3);
}

TEST(Edges, AFloat16GradientDoesNotUnderflowOnItsWay) {
  const Graph graph =
      InHalves(Written("x: a = multiply x 32768; b = divide a 32768; y = divide b 4096: y"));
  ExpectEach(Derivative(graph, Halves({1}), 1), {0x1p-12});
  EXPECT_THAT(OrRefuse(Check(graph, graph.outputs, {{"x", Halves({1})}})).faults, IsEmpty());
}

TEST(Edges, Float16IsRoundedByACastToItAndForAComparison) {
  const Tensor x = Halves({2048});  // The next is 2050.
  const Graph cast = Written("x: s = add x 1; h = cast s; y = subtract h x: y", "",
                             {{"h", {{"dtype", kFloat16}}}});
  ExpectEach(Derivative(cast, x, 0), {0}, 0);
  ExpectEach(Derivative(InHalves(Written("x: s = add x 1; y = equals s x: y")), x, 0), {1}, 0);
}

// The product is 0.99976, which is stored as 1.
TEST(Edges, Float16IsRoundedBeforeAStep) {
  for (const char* text :
       {"x: p = multiply x 0.1; y = floor p: y", "x: p = multiply x 0.1; y = trunc p: y"}) {
    ExpectEach(Derivative(InHalves(Written(text)), Halves({10}), 0), {1}, 0);
  }
}

TEST(Edges, Float16ReachesFloat64Unrounded) {
  const Graph graph =
      InHalves(Written("x: p = multiply x 32768; w = cast p; v = sqrt w; y = divide v 32768: y", "",
                       {{"w", {{"dtype", kFloat64}}}}));
  ExpectEach(Derivative(graph, Halves({2048}), 0), {0.25});
  ExpectEach(Derivative(graph, Halves({2048}), 1), {0x1p-14});
}

TEST(Edges, BatchNormKeepsTheDTypesOfMixedPrecision) {
  const Graph graph = Written("x m v: y a b = batch_norm x _ _ m v: y a b", "",
                              {{"y", {{"training", true}, {"momentum", 0.5}}}});
  const std::vector<Tensor> results =
      RunPlan(graph, {{"x", Halves({1000, 3000})}, {"m", Floats({1})}, {"v", Floats({2})}});
  EXPECT_EQ(results[0].dtype(), kFloat16);
  ExpectEach(results[0], {-1, 1});
  ExpectEach(results[1], {1000.5}, 0);
  ExpectEach(results[2], {500001}, 0);
}

// The kernel computes the scores of few queries in one way, and those of many in another.
class FusedAttention : public ::testing::TestWithParam<int64_t> {
 protected:
  NamedTensors Operands(double size) const {
    return {{"q", RandomTensor({kFloat32, {GetParam(), 40}}, 1, -size, size)},
            {"k", RandomTensor({kFloat32, {37, 40}}, 2, -size, size)},
            {"v", RandomTensor({kFloat32, {37, 40}}, 3)}};
  }

  // y, and the gradients of q, k and v.
  static std::vector<Tensor> Run(const Graph& graph, NamedTensors fed) {
    const Tensor y = RunPlan(graph, fed)[0];
    const Graph gradients = GradientGraph(graph, fed, /*ones=*/true);
    std::vector<Tensor> results = RunPlan(gradients, fed);
    results.insert(results.begin(), y);
    return results;
  }
};

TEST_P(FusedAttention, PassesNoGradientThroughSaturatedScores) {
  const std::vector<Tensor> results = Run(Written("q k v: y = attention q k v: y"), Operands(1e4));
  EXPECT_THAT(results[1].ToDoubles(), ::testing::Each(0));
  EXPECT_THAT(results[2].ToDoubles(), ::testing::Each(0));
  double weight = 0;  // Each query gives all of its weight to one key.
  for (const double dv : results[3].ToDoubles()) weight += dv;
  EXPECT_EQ(weight, 40 * GetParam());
}

TEST_P(FusedAttention, IgnoresWhatAHiddenKeyHolds) {
  for (const bool causal : {false, true}) {
    NamedTensors fed = Operands(1);
    fed["seen"] = Tensor::FromInts({kBool, {37}}, Ints(37, 1));
    fed["seen"].Set(1, 0);
    const Graph graph = Written(
        causal ? "q k v: y = attention q k v: y" : "q k v seen: y = attention q k v seen: y", "",
        {{"y", {{"causal", causal}}}});
    const std::vector<Tensor> clean = Run(graph, fed);
    const int64_t hidden = causal ? GetParam() : 1;
    fed["k"].Set(hidden * 40 + 3, NAN);
    fed["v"].Set(hidden * 40 + 39, HUGE_VAL);
    const std::vector<Tensor> got = Run(graph, fed);
    for (int index = 0; index < 4; ++index) EXPECT_TRUE(Close(got[index], clean[index], 1e-5));
  }
}

TEST_P(FusedAttention, KeepsALaterValueOutOfEarlierQueries) {
  NamedTensors fed = Operands(1);
  const Graph graph = Written("q k v: y = attention q k v: y", "", {{"y", {{"causal", true}}}});
  const Tensor clean = RunPlan(graph, fed)[0];
  fed["v"].Set((GetParam() - 1) * 40, NAN);
  const Tensor got = RunPlan(graph, fed)[0];
  EXPECT_TRUE(Close(got.Rows(0, GetParam() - 1), clean.Rows(0, GetParam() - 1), 1e-5));
  EXPECT_TRUE(std::isnan(got.DoubleAt((GetParam() - 1) * 40)));
}

INSTANTIATE_TEST_SUITE_P(Queries, FusedAttention, ::testing::Values(3, 30));

}  // namespace
}  // namespace flatgrad::testing
