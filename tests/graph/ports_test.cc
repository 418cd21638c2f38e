// What the nodes of a graph show of its inputs, outputs and loss.
#include "graph/graph_builder.h"
#include "graph/signature.h"
#include "runtime/transform/signature/from_nodes.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

Graph Described(const std::function<void(GraphBuilder&)>& write) {
  GraphBuilder builder;
  builder.Input("x", kFloat32, Shape{12, kAnySize, 3});
  builder.Parameter("w", Tensor::Zeros({kFloat32, {3, 5}}));
  write(builder);
  Graph graph = ValueOrFail(std::move(builder).Build());
  DescribeFromNodes(graph);
  return graph;
}

TEST(Ports, HaveTheSamplesWhereARecurrenceReadsThemUnlessTheUserSaysOtherwise) {
  Graph graph = Described([](GraphBuilder& b) {
    b.Input("steps", kFloat32, Shape{12, kAnySize});
    b.Input("kinds", kInt64, Shape{kAnySize});
    b.Output(b.Apply("gru", {b.Apply("matmul", {"x", "w"}), "w", "w"}));
  });
  const auto axes = [&] {
    const Ports& ports = graph.signature().ports;
    return Ints{ports.BatchAxisOf("x"), ports.BatchAxisOf("steps"), ports.BatchAxisOf("kinds")};
  };
  EXPECT_EQ(axes(), (Ints{1, 1, 0}));
  StateBatchAxes(graph, {"x=0"});
  EXPECT_EQ(axes(), (Ints{0, 0, 0}));
  ExpectRefusal(Guarded([&] { StateBatchAxes(graph, {"kinds=1"}); }), {"\"kinds\"", "0 to 0"});
  ExpectRefusal(Guarded([&] { StateBatchAxes(graph, {"w=0"}); }), {"no input"});
}

TEST(Ports, HaveTheSamplesSecondForPyTorchsAttention) {
  const Graph graph = Described([](GraphBuilder& b) {
    const auto cut = b.Apply("expand_dims", {b.Apply("reshape", {b.Apply("matmul", {"x", "w"})})});
    b.Output(b.Apply("transpose", {cut}, "", {{"permutation", Ints{3, 1, 2, 0, 4}}}));
  });
  EXPECT_EQ(graph.signature().ports.BatchAxisOf("x"), 1);
}

TEST(Ports, KnowAScalingByConstantsFromALayer) {
  const auto scaling_by = [](bool trains) {
    const Graph graph = Described([&](GraphBuilder& b) {
      const Tensor mean = Tensor::FromDoubles({kFloat32, {3}}, {0.25, 0.5, 0.75});
      const auto centred =
          b.Apply("sub", {"x", trains ? b.Parameter("mean", mean) : b.Constant("mean", mean)});
      b.Output(b.Apply("mul", {b.Constant("gain", Tensor::Scalar(kFloat32, 4)), centred}));
    });
    return graph.signature().ports.inputs.at("x").scales_itself;
  };
  EXPECT_DOUBLE_EQ(scaling_by(false).value().value.centre, 0.5);
  EXPECT_DOUBLE_EQ(scaling_by(false).value().value.spread, 0.25);
  EXPECT_FALSE(scaling_by(true));
}

TEST(Ports, TellOutputsAndTheTermsOfALoss) {
  const Graph graph = Described([](GraphBuilder& b) {
    const auto scores = b.Apply("softmax", {b.Apply("matmul", {"x", "w"})});
    b.Output(b.Apply("transpose", {scores}, "p", {{"permutation", Ints{0, 2, 1}}}));
    b.Output(b.Apply("argmax", {"p"}, "best"));
    const auto rows = b.Apply("reduce_mean", {"p"}, "rows", {{"axes", 1}});
    b.Loss(b.Apply("add", {b.Apply("reduce_sum", {rows}, "sum"), b.Apply("reduce_mean", {"w"})}));
  });
  std::vector<std::string> lines;
  for (const SignatureLine& line : Lines(graph.signature().ports)) {
    lines.push_back(line.subject + ": " + line.statement);
  }
  EXPECT_THAT(lines, ::testing::ElementsAre("x: samples on axis 0", "best: a label",
                                            "p: probabilities", "p: 5 classes",
                                            "p: classes on axis 1", "sum: a sum over the batch"));
}

}  // namespace
}  // namespace flatgrad
