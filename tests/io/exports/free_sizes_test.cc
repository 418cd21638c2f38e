#include "graph/signature.h"
#include "tests/io/exports/saved.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

Tensor Floats(const Shape& shape, uint64_t key = 1) {
  return RandomTensor({kFloat32, shape}, key, -1, 1);
}
Tensor Labels(const Shape& shape) { return RandomTensor({kInt64, shape}, 2, 0, 2); }

std::string ErrorOf(const Saved& saved, const NamedTensors& fed) {
  return Guarded([&] { RunPlan(saved.read, fed); }).ToString();
}

Graph Perceptron() {
  GraphBuilder g;
  g.Input("x", kFloat32, Shape{kAnySize, 4});
  g.Input("labels", kInt64, Shape{kAnySize});
  g.Apply("multiply", {"x", g.Constant("scale", Floats({4}))}, "scaled");
  g.Apply("gemm", {"scaled", g.Parameter("w", Floats({4, 3})), g.Parameter("b", Floats({3}))}, "h");
  g.Output(
      g.Apply("multiply", {g.Apply("relu", {"h"}), g.Parameter("gain", Floats({}))}, "logits"));
  g.Loss(g.Apply("softmax_cross_entropy", {"logits", "labels"}, "loss"));
  return Built(std::move(g));
}

TEST(SavedModel, HasPlainNodesItsNamesAndItsSignature) {
  Graph graph = Perceptron();
  graph.EditSignature().ports.outputs["logits"].classes = {{"a", "b", "c"},
                                                           {Authority::kUser, "a table"}};
  const Saved saved(graph);
  EXPECT_EQ(saved.Count("Gemm") + saved.Count("Relu") + saved.Count("Mul"), 4);
  EXPECT_EQ(saved.Count("Reshape") + saved.Count("Shape") + saved.Count("Identity"), 0);
  EXPECT_EQ(saved.read.Find("labels"), kNoValue);
  EXPECT_NE(saved.read.Find("h"), kNoValue);
  std::vector<std::string> trained;
  for (const ValueId value : saved.read.LeavesOf(LeafKind::kParameter))
    trained.push_back(saved.read.NameOf(value));
  EXPECT_THAT(trained, ElementsAre("w", "b", "gain"));
  EXPECT_THAT(saved.read.signature().ports.outputs.at("logits").classes->value,
              ElementsAre("a", "b", "c"));
  for (const int64_t batch : {0, 1, 9}) saved.ExpectSame({{"x", Floats({batch, 4})}});
}

TEST(SavedModel, StillStopsAGradient) {
  GraphBuilder g;
  g.Output(
      g.Apply("multiply", {g.Input("x", kFloat32, Shape{2}), g.Apply("stop_gradient", {"x"})}));
  const Graph graph = Built(std::move(g));
  const NamedTensors fed = {{"x", Floats({2})}};
  EXPECT_TRUE(Close(RunPlan(WithGradients(Saved(graph).read, {"x"}), fed)[0],
                    RunPlan(WithGradients(graph, {"x"}), fed)[0], 1e-6));
}

TEST(SavedSizes, AMeanOverTheBatchFollowsIt) {
  Graph graph = Perceptron();
  graph.outputs = std::exchange(graph.losses, {});
  const Saved saved(WithGradients(graph, {"w", "b", "x"}));
  EXPECT_THAT(saved.warnings, IsEmpty());
  for (const int64_t batch : {1, 2, 3, 50}) {
    saved.ExpectSame({{"x", Floats({batch, 4})}, {"labels", Labels({batch})}});
  }
  EXPECT_THAT(ErrorOf(saved, {{"x", Floats({3, 4})}, {"labels", Labels({1})}}),
              HasSubstr("input labels has the wrong size"));
}

TEST(SavedSizes, ImagesMayHaveAnySize) {
  GraphBuilder g;
  g.Input("x", kFloat32, Shape{kAnySize, 2, kAnySize, kAnySize});
  g.Apply("conv", {"x", g.Parameter("w", Floats({4, 1, 3, 3}))}, "a",
          {{"group", 2}, {"strides", Ints{2, 3}}, {"pads", Ints{1, 1, 1, 0}}});
  g.Apply("max_pool", {"a"}, "b", {{"kernel_shape", Ints{2, 2}}, {"strides", Ints{2, 2}}});
  g.Apply("conv_transpose", {"b", g.Parameter("v", Floats({4, 2, 2, 2}))}, "c",
          {{"strides", Ints{2, 2}}});
  g.Apply("resize", {"c"}, "d", {{"scales", std::vector<double>{1, 1, 2, 3}}});
  g.Output(g.Apply("global_average_pool", {g.Apply("tanh", {"d"})}));
  const Saved saved(WithGradients(Built(std::move(g)), {"x", "w", "v"}));
  EXPECT_THAT(saved.ShapeOf("x"), ElementsAre(kAnySize, 2, kAnySize, kAnySize));
  for (const Shape& shape : {Shape{1, 2, 3, 5}, Shape{2, 2, 9, 14}, Shape{3, 2, 18, 10}}) {
    saved.ExpectSame({{"x", Floats(shape)}}, 1e-4);
  }
}

TEST(SavedSizes, ASequenceMayBeAsLongAsItsTableOfPositions) {
  GraphBuilder g;
  g.Input("x", kFloat32, Shape{kAnySize, kAnySize, 4});
  const std::string length = g.Apply("shape_of", {"x"}, "", {{"start", 1}, {"end", 2}});
  const std::string positions =
      g.Apply("slice", {g.Parameter("table", Floats({20, 4})), "", length}, "", {{"starts", 0}});
  g.Apply("add", {"x", positions}, "h");
  const std::string scores =
      g.Apply("trilu", {g.Apply("matmul", {"h", "h"}, "", {{"transpose_b", true}})});
  g.Output(g.Apply("reduce_mean", {g.Apply("square", {g.Apply("softmax", {scores})})}));
  const Saved saved(WithGradients(Built(std::move(g)), {"x", "table"}));
  for (const int64_t steps : {1, 4, 19, 20}) saved.ExpectSame({{"x", Floats({2, steps, 4})}}, 1e-4);
}

TEST(SavedSizes, ATensorsDiagonalMayHaveSeveralFreeAxes) {
  GraphBuilder g;
  g.Output(g.Apply("diag", {g.Input("x", kFloat32, Shape{kAnySize, kAnySize})}, "whole"));
  g.Output(g.Apply("diag_part", {"whole"}));
  const Saved saved(Built(std::move(g)));
  for (const Shape& shape : {Shape{1, 4}, Shape{3, 2}}) saved.ExpectSame({{"x", Floats(shape)}});
}

TEST(SavedSizes, AWindowThatCutsOnlyLongInputsIsSeen) {
  GraphBuilder g;
  g.Apply("slice", {g.Input("x", kFloat32, Shape{kAnySize})}, "cut",
          {{"starts", -1000}, {"ends", INT64_MAX}});
  g.Output(g.Apply("reduce_variance", {"cut"}));
  const Saved saved(Built(std::move(g)));
  for (const int64_t size : {2, 999, 1500}) saved.ExpectSame({{"x", Floats({size})}});
}

TEST(SavedSizes, ASizeTooSmallForTheNodesIsRefusedByTheFile) {
  GraphBuilder g;
  g.Apply("slice", {g.Input("x", kFloat32, Shape{kAnySize})}, "cut", {{"starts", 0}, {"ends", -3}});
  g.Output(g.Apply("square", {"cut"}));
  const Saved saved(WithGradients(Built(std::move(g)), {"x"}));
  EXPECT_THAT(saved.warnings, ElementsAre(HasSubstr("axis 0 of input \"x\" must be at least 4")));
  saved.ExpectSame({{"x", Floats({4})}});
  EXPECT_THAT(ErrorOf(saved, {{"x", Floats({2})}}), HasSubstr("too small"));
}

TEST(SavedSizes, TheDataMayDecideOne) {
  GraphBuilder g;
  g.Input("x", kFloat32, Shape{kAnySize});
  g.Apply("compress",
          {"x", g.Apply("greater", {"x", g.Constant("zero", Tensor::Scalar(kFloat32, 0))})},
          "kept");
  g.Output(g.Apply("reduce_mean", {g.Apply("square", {"kept"})}));
  const Saved saved(WithGradients(Built(std::move(g)), {"x"}));
  for (const int64_t size : {1, 2, 7, 30}) saved.ExpectSame({{"x", Floats({size}, size)}});
}

TEST(SavedSizes, TheGradientOfARecurrenceNeedsAnExampleOfItsSteps) {
  GraphBuilder g;
  g.Input("x", kFloat32, Shape{kAnySize, kAnySize, 2});
  g.Output(g.Apply(
      "lstm", {"x", g.Parameter("w", Floats({1, 12, 2})), g.Parameter("r", Floats({1, 12, 3}))},
      "y", {{"layout", 1}}));
  const Graph graph = Built(std::move(g));
  Saved(graph).ExpectSame({{"x", Floats({2, 9, 2})}});

  const Graph gradients = WithGradients(graph, {"w"});
  ExpectRefusal(Guarded([&] { const Saved saved(gradients); }),
                {"axis 1 of input \"x\"", "lstm", "example"});
  const Saved saved(gradients, {{"x", Floats({1, 5, 2})}});
  EXPECT_THAT(saved.warnings, ElementsAre(HasSubstr("axis 1 of input \"x\" is fixed at 5")));
  EXPECT_THAT(saved.ShapeOf("x"), ElementsAre(kAnySize, 5, 2));
  saved.ExpectSame({{"x", Floats({3, 5, 2})}});
}

TEST(SavedSizes, AnInputThatDecidesAShapeMustStayAsInTheExample) {
  GraphBuilder g;
  g.Output(g.Apply("reduce_sum", {g.Input("x"), g.Input("axes", kInt64, Shape{1})}));
  const Graph graph = Built(std::move(g));
  ExpectRefusal(Guarded([&] { const Saved saved(graph); }), {"\"x\"", "example"});
  NamedTensors fed = {{"x", Floats({2, 2})}, {"axes", Tensor::FromInts({kInt64, {1}}, {1})}};
  const Saved saved(graph, fed);
  EXPECT_THAT(saved.warnings, ElementsAre(HasSubstr("\"axes\" must have the example's values")));
  fed["x"] = Floats({5, 2});
  saved.ExpectSame(fed);
  fed["axes"] = Tensor::FromInts({kInt64, {1}}, {0});
  EXPECT_THAT(ErrorOf(saved, fed), HasSubstr("saved for other sizes or settings"));
}

}  // namespace
}  // namespace flatgrad::testing
