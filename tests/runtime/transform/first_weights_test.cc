#include "runtime/transform/values/first_weights.h"

#include <cmath>

#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

Graph WithWeight(const char* initializer, const Shape& shape) {
  Graph graph;
  graph.leaves.push_back({LeafKind::kInput, graph.Intern("x")});
  graph.leaves.push_back(
      {LeafKind::kParameter, graph.Intern("w"), kFloat32, shape, {}, initializer});
  return graph;
}
constexpr ValueId kX = 0;
constexpr ValueId kW = 1;

// Of thousands of uniform numbers, the largest is within 1% of their bound.
void ExpectBound(Graph graph, double bound) {
  InitializeParameters(graph, 3);
  double largest = 0;
  for (const double value : graph.leaves[kW].data.ToDoubles())
    largest = std::max(largest, std::abs(value));
  EXPECT_NEAR(largest / bound, 0.995, 0.0051);
}

Graph Using(const char* op, const char* initializer, const Shape& shape, const Attrs& attrs = {}) {
  Graph graph = WithWeight(initializer, shape);
  graph.Append(op, {kX, kW}, "y", attrs);
  return graph;
}

TEST(InitializeParameters, CountsTheInputsThatEachOutputSums) {
  ExpectBound(Using("conv", "he_uniform", {64, 8, 3, 3}), std::sqrt(6.0 / 72));
  ExpectBound(Using("conv", "uniform", {64, 8, 5}), 1 / std::sqrt(40.0));
  ExpectBound(Using("deform_conv", "glorot_uniform", {64, 8, 3, 3}), std::sqrt(6.0 / (72 + 576)));
  ExpectBound(Using("conv_transpose", "he_uniform", {64, 8, 3, 3}, {{"group", 2}}),
              std::sqrt(6.0 / 288));
  ExpectBound(Using("lstm", "he_uniform", {2, 128, 10}), std::sqrt(6.0 / 10));
  ExpectBound(Using("matmul", "he_uniform", {200, 10}), std::sqrt(6.0 / 200));
  ExpectBound(Using("gemm", "he_uniform", {200, 10}, {{"transpose_b", true}}), std::sqrt(6.0 / 10));
  ExpectBound(Using("add", "he_uniform", {20, 10, 10}), std::sqrt(6.0 / 200));
}

TEST(InitializeParameters, FollowsAWeightThroughTranspositionsAndFunctions) {
  Graph graph = WithWeight("he_uniform", {3, 3, 8, 64});
  Graph& layer = graph.functions.emplace_back(WithWeight("", {}));
  layer.name = "layer";
  layer.leaves[kW].kind = LeafKind::kInput;
  layer.Append("conv_transpose", {kX, kW}, "y");
  const ValueId moved =
      graph.Append("transpose", {kW}, "moved", {{"permutation", Ints{3, 2, 0, 1}}});
  graph.Append("layer", {kX, graph.Append("identity", {moved}, "same")}, "y");
  ExpectBound(graph, std::sqrt(6.0 / 576));
}

TEST(RedrawAsVersion1, GivesDrawnFiltersTheScaleOfTheirShapeAndLeavesOthers) {
  Graph filters = Using("conv", "he_uniform", {4, 2, 3, 3});
  Graph by_shape = WithWeight("he_uniform", {4, 2, 3, 3});
  InitializeParameters(filters, 5);
  InitializeParameters(by_shape, 5);
  const Tensor drawn = filters.leaves[kW].data;
  RedrawAsVersion1(filters, 6);
  EXPECT_TRUE(filters.leaves[kW].data.Identical(drawn));
  RedrawAsVersion1(filters, 5);
  EXPECT_FALSE(filters.leaves[kW].data.Identical(drawn));
  EXPECT_TRUE(filters.leaves[kW].data.Identical(by_shape.leaves[kW].data));
}

}  // namespace
}  // namespace flatgrad
