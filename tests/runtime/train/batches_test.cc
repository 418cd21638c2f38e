// Batches that are short, empty, of a fixed size, or along another axis than the first.
#include <cmath>

#include "graph/elements.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/modes/random_key.h"
#include "runtime/transform/signature/from_nodes.h"
#include "tests/runtime/train/network.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;
using ::testing::IsEmpty;

const TrainOptions kDescent = {
    .epochs = 2, .batch = 5, .shuffle = false, .optimizer = {"sgd", 0.05}};

Graph Described(GraphBuilder builder) {
  Graph graph = ValueOrFail(std::move(builder).Build());
  DescribeFromNodes(graph);
  return graph;
}

// No larger batch can pass this.
std::string Pinned(GraphBuilder& builder, const std::string& h, int64_t batch) {
  return batch == kAnySize ? h
                           : builder.Apply("broadcast_to", {h}, "", {{"shape", Ints{batch, 7}}});
}

std::string Normalized(GraphBuilder& builder, const std::string& h) {
  return builder.Apply("batch_norm",
                       {h, "", "", builder.Parameter("mean", {kFloat64, {7}}, "zeros"),
                        builder.Parameter("variance", {kFloat64, {7}}, "ones")});
}

TEST(Batches, WithEveryLabelIgnoredCountForNothing) {
  Graph graph = Network().Build();
  graph.nodes.back().attrs.Set("ignore_index", 9);
  NamedTensors data = Network().Data(10);
  const NamedTensors first = Network().Data(5);
  for (int i = 5; i < 10; ++i) data["labels"].Set(i, 9);
  const TrainOutcome got = ValueOrFail(Training(graph, data).Try(kDescent, data));
  const TrainOutcome wanted = ValueOrFail(Training(graph, first).Try(kDescent, first));
  ExpectNear(WeightsOf(got.graph), WeightsOf(wanted.graph), 0);
  EXPECT_EQ(got.epochs[1].validation_loss, wanted.epochs[1].validation_loss);
  EXPECT_EQ(got.epochs[1].loss, wanted.epochs[1].loss);
}

TEST(Batches, WithAnEmptyMaskCountForNothing) {
  GraphBuilder b;
  b.Input("x", kFloat64, Shape{kAnySize});
  b.Input("mask", kFloat64, Shape{kAnySize});
  b.Parameter("w", Tensor::Scalar(kFloat64, 1));
  const auto total = b.Apply("reduce_sum", {b.Apply("mul", {b.Apply("mul", {"x", "w"}), "mask"})});
  b.Loss(b.Apply("divide", {total, b.Apply("reduce_sum", {"mask"})}));
  Training training(Described(std::move(b)),
                    {{"x", Tensor::FromDoubles({kFloat64, {2}}, {3, 4})},
                     {"mask", Tensor::FromDoubles({kFloat64, {2}}, {0, 1})}});
  EXPECT_EQ(training.WeightsAfter({.batch = 1, .optimizer = {"sgd", 0.125}}).at("w").DoubleAt(0),
            0.5);
  const TrainOutcome still =
      ValueOrFail(training.Try({.batch = 1, .optimizer = {"sgd", 0}}, training.data));
  EXPECT_EQ(still.epochs[0].loss, 4);
  EXPECT_EQ(still.epochs[0].validation_loss, 4);
}

// The loss is the norm of x w, which no sum or mean over the samples gives.
Training Tied(int64_t samples) {
  GraphBuilder b;
  b.Input("x", kFloat64, Shape{4});
  b.Parameter("w", Tensor::Scalar(kFloat64, 1));
  b.Loss(b.Apply("reduce_norm2", {b.Apply("mul", {"x", "w"})}));
  Tensor x = Tensor::Zeros({kFloat64, {samples}});
  for (int64_t i = 0; i < samples; ++i) x.Set(i, i < 4 ? 1 : 2);
  return {Described(std::move(b)), {{"x", x}}};
}

TEST(Batches, WhoseLossTiesTheSamplesHaveTheModelsOwnSize) {
  TrainOptions options = {.batch = 8, .shuffle = false, .optimizer = {"sgd", 0.125}};
  ExpectRefusal(Tied(8).Try(options).status(), {"exactly 4 samples", "--batch 4"});
  options.batch_is_default = true;
  ExpectRefusal(Tied(3).Try(options).status(), {"only 3"});
  // The last sample, which is 2, shares its batch with three of the ones.
  EXPECT_NEAR(Tied(5).WeightsAfter(options).at("w").DoubleAt(0), 1 - (2 + std::sqrt(7.0)) / 8,
              1e-12);
}

TEST(Batches, OfAFixedSizeGiveTheFreeResultForALossOfSeveralTerms) {
  const auto model = [](int64_t batch, bool pinned) {
    Graph g = Network{
        .batch = batch, .between = [&](GraphBuilder& b, const std::string& h) {
          return pinned ? Pinned(b, h, batch) : h;
        }}.Build();
    g.nodes.back().attrs.Set("ignore_index", 1);
    const ValueId squares = g.Append("square", {g.Find("logits")}, "squares");
    const ValueId mean =
        batch == kAnySize
            ? g.Append("reduce_mean", {squares}, "mean")
            : g.Append(
                  "divide",
                  {g.Append("reduce_sum", {squares}, "sum"),
                   g.AppendLeaf(LeafKind::kConstant, "size", Tensor::Scalar(kFloat64, 3 * batch))},
                  "mean");
    g.losses.push_back(g.Append("sqrt", {mean}, "root"));
    return g;
  };
  const NamedTensors data = Network().Data(23);
  const TrainOutcome free = ValueOrFail(Training(model(kAnySize, false), data).Try(kDescent, data));
  for (const bool pinned : {false, true}) {
    Training fixed(model(4, pinned), data);
    const TrainOutcome got = ValueOrFail(fixed.Try(kDescent, data));
    ExpectNear(WeightsOf(got.graph), WeightsOf(free.graph), 1e-12);
    EXPECT_NEAR(*got.epochs[1].validation_loss, *free.epochs[1].validation_loss, 1e-12);
    EXPECT_EQ(fixed.start.slice_size, pinned ? 4 : 0);
    EXPECT_THAT(fixed.warnings, IsEmpty());
  }
}

TEST(BatchNorm, SeesNoPadding) {
  const NamedTensors data = Network().Data(23);
  const NamedTensors free =
      Training(Network{.between = Normalized}.Build(), data).WeightsAfter(kDescent);
  for (const bool pinned : {false, true}) {
    const auto between = [&](GraphBuilder& b, const std::string& h) {
      return Normalized(b, pinned ? Pinned(b, h, 20) : h);
    };
    Training fixed(Network{.batch = 20, .between = between}.Build(), data);
    ExpectNear(fixed.WeightsAfter(kDescent), free, 1e-11);
    EXPECT_EQ(fixed.start.slice_size, pinned ? 20 : 0);
  }
}

TEST(BatchNorm, TracksItsStatisticsInsideBranchesAndLoops) {
  const auto function = [](const char* name, const char* op, GraphBuilder::Names inputs,
                           Attrs attrs = {}) {
    GraphBuilder b(name);
    for (const char* input : {"h", "m", "v"}) b.Input(input);
    b.Constant("yes", Tensor::Scalar(kBool, 1));
    b.Output(b.Apply(op, inputs, "", std::move(attrs)));
    return ValueOrFail(std::move(b).Build());
  };
  // The layer runs twice inside, and once after that.
  const auto trained = [&](const std::string& form) {
    const auto between = [&](GraphBuilder& b, const std::string& first) {
      b.AddFunction(function("norm", "batch_norm", {"h", "", "", "m", "v"}));
      b.AddFunction(function("plain", "identity", {"h"}));
      b.AddFunction(
          function("branch", "if", {"yes", "h", "m", "v"}, {{"then", "norm"}, {"else", "plain"}}));
      b.Parameter("mean", {kFloat64, {7}}, "zeros");
      b.Parameter("variance", {kFloat64, {7}}, "ones");
      const auto call = [&](const std::string& op, const std::string& h) {
        return b.Apply(op, {h, "mean", "variance"});
      };
      if (form != "loop") return call("norm", call(form, call(form, first)));
      const auto twice = b.Constant("twice", Tensor::Scalar(kInt64, 2));
      return call("norm", b.Apply("while", {twice, first, "mean", "variance"}, "",
                                  {{"body", "branch"}, {"captured", 2}}));
    };
    Training training(Network{.between = between}.Build(), Network().Data(10));
    const TrainOutcome result = ValueOrFail(training.Try(kDescent, training.data));
    EXPECT_EQ(training.warnings.empty(), form != "loop");
    NamedTensors all = WeightsOf(result.graph);
    all["validation"] = Tensor::Scalar(kFloat64, result.epochs[1].validation_loss.value());
    return all;
  };
  const NamedTensors wanted = trained("norm");
  EXPECT_NE(wanted.at("variance").DoubleAt(0), 1);
  for (const char* form : {"branch", "loop"}) ExpectNear(trained(form), wanted, 1e-11);
}

TEST(BatchNorm, LearnsNoStatisticsFromOneValue) {
  const Graph graph = Network{.between = Normalized}.Build();
  TrainOptions once = kDescent;
  once.epochs = 1;
  const NamedTensors five = Training(graph, Network().Data(5)).WeightsAfter(once);
  Training six(graph, Network().Data(6));
  EXPECT_TRUE(six.WeightsAfter(once).at("variance").Identical(five.at("variance")));
  EXPECT_THAT(six.warnings, IsEmpty());
  EXPECT_THAT(six.WeightsAfter({.batch = 1}).at("variance").ToDoubles(), ::testing::Each(1));
  EXPECT_THAT(six.warnings, ElementsAre(HasSubstr("a batch of one sample")));
}

// Takes [3 steps, samples, 2] or [samples, 3 steps, 2], and gives 4 scores for each step.
Graph Recurrence(bool time_major, int64_t batch) {
  GraphBuilder b;
  b.Input("x", kFloat64, time_major ? Shape{3, batch, 2} : Shape{batch, 3, 2});
  const auto swapped = [&](const std::string& x) {
    return time_major ? x : b.Apply("transpose", {x}, "", {{"permutation", Ints{1, 0, 2}}});
  };
  const auto states =
      b.Apply("rnn", {swapped("x"), b.Parameter("w", Random(kFloat64, {1, 4, 2}, 1)),
                      b.Parameter("r", Random(kFloat64, {1, 4, 4}, 2))});
  const auto scores = b.Apply("squeeze", {states}, "", {{"axes", 1}});
  b.Output(swapped(batch == kAnySize
                       ? scores
                       : b.Apply("reshape", {scores}, "", {{"shape", Ints{3, batch, 4}}})));
  return Described(std::move(b));
}

TEST(Batches, LieAlongTheAxisThatARecurrenceReadsThemFrom) {
  Tensor labels = Tensor::Zeros({kInt64, {7, 3}});
  for (int i = 0; i < 21; ++i) labels.Set(i, RandomBits(1, i) % 4);
  const NamedTensors first = {{"x", Random(kFloat64, {7, 3, 2}, 3)}, {"labels", labels}};
  NamedTensors second;
  for (const auto& [name, array] : first) second[name] = WithAxisMoved(array, 0, 1);
  const auto trained = [](Graph graph, const NamedTensors& data) {
    AttachLoss(graph, {kCrossEntropy, graph.outputs[0]}, data, SessionEvaluator());
    return Training(graph, data).WeightsAfter({.epochs = 2, .batch = 4, .optimizer = {"sgd", 0.1}});
  };
  const NamedTensors wanted = trained(Recurrence(false, kAnySize), first);
  for (const int64_t batch : Ints{kAnySize, 1, 3}) {
    ExpectNear(trained(Recurrence(true, batch), second), wanted, 1e-12);
  }
}

TEST(Batches, OfATimeMajorModelCountNoPaddingAsRightOrWrong) {
  Tensor labels = Tensor::Zeros({kInt64, {3, 21}});
  for (int i = 0; i < 63; ++i) labels.Set(i, RandomBits(1, i) % 4);
  const auto accuracy = [&](int64_t batch) {
    Graph g = Recurrence(true, batch);
    const ValueId given = g.Intern("labels");
    g.leaves.push_back({LeafKind::kInput, given, kInt64, Shape{3, batch}});
    StateBatchAxes(g, {"labels=1"});
    const ValueId rows = g.Append("reshape", {g.outputs[0]}, "rows", {{"shape", Ints{-1, 4}}});
    const ValueId flat = g.Append("reshape", {given}, "flat", {{"shape", Ints{-1}}});
    g.losses = {g.Append("softmax_cross_entropy", {rows, flat}, "loss")};
    return Training(g, {{"x", Random(kFloat64, {3, 21, 2}, 3)}, {"labels", labels}}).Accuracy();
  };
  EXPECT_EQ(accuracy(17), accuracy(kAnySize));
}

TEST(Batches, NeedTheUsersWordWhereAttentionRunsAlongTheFirstAxis) {
  GraphBuilder b;
  b.Input("x", kFloat64, Shape{kAnySize, kAnySize, 2});
  const auto projected = b.Apply("matmul", {"x", b.Parameter("w", Random(kFloat64, {2, 2}, 1))});
  const auto heads =
      b.Apply("transpose", {b.Apply("reshape", {projected, b.Apply("shape_of", {"x"})})}, "",
              {{"permutation", Ints{1, 0, 2}}});
  b.Loss(b.Apply("reduce_sqnorm", {b.Apply("attention", {heads, heads, heads})}));
  Training training(Described(std::move(b)), {{"x", Random(kFloat64, {3, 6, 2}, 2)}});
  ExpectRefusal(training.Try({}).status(), {"--batch-axis 1"});
  StateBatchAxes(training.graph, {"1"});
  EXPECT_TRUE(training.Try({}).ok());
  EXPECT_EQ(training.start.samples, 6);
}

Tensor LogitsOf(const Graph& graph) {
  return SessionEvaluator().Prepare(graph, {graph.Find("logits")})(Network().Data(4))[0];
}

TEST(Modes, AreOffInATrainedModelAndOnWhenItTrainsAgain) {
  const auto dropout = [](GraphBuilder& b, const std::string& h) {
    return b.Apply("dropout", {h, "", b.Constant("on", Tensor::Scalar(kBool, 1))});
  };
  const Graph given = Network{.between = dropout}.Build();
  Graph off = given;
  SwitchOffTrainingModes(off);
  EXPECT_TRUE(LogitsOf(off).Identical(LogitsOf(Network().Build())));
  off.metadata["imported_from"] = "ONNX";
  const NamedTensors data = Network().Data(10);
  ExpectNear(Training(off, data).WeightsAfter(kDescent),
             Training(given, data).WeightsAfter(kDescent), 0);
}

TEST(RandomNodes, FollowTheSeedOutsideOfTraining) {
  const auto noisy = [](GraphBuilder& b, const std::string& h) {
    return b.Apply("add", {h, b.Apply("random_normal", {h})});
  };
  const auto seeded = [&](uint64_t seed) {
    Graph graph = Network{.between = noisy}.Build();
    SeedRandomNodes(graph, seed);
    return graph;
  };
  EXPECT_TRUE(LogitsOf(seeded(1)).Identical(LogitsOf(seeded(1))));
  EXPECT_FALSE(LogitsOf(seeded(1)).Identical(LogitsOf(seeded(2))));
  const NamedTensors data = Network().Data(10);
  ExpectNear(Training(seeded(1), data).WeightsAfter(kDescent),
             Training(seeded(0), data).WeightsAfter(kDescent), 0);
}

TEST(HalfModels, TrainOnGradientsThatSixteenBitsCannotHold) {
  GraphBuilder b;
  b.Input("x", kFloat16, Shape{kAnySize, 4096});
  b.Output(b.Apply("multiply",
                   {"x", b.Parameter("w", Tensor::FromDoubles({kFloat16, {1}}, {0x1p-14}))}));
  Graph graph = Described(std::move(b));
  const NamedTensors data = {
      {"x", Tensor::FromDoubles({kFloat16, {4, 4096}}, std::vector<double>(4 * 4096, 1))},
      {"labels", Tensor::Zeros({kFloat16, {4, 4096}})}};
  AttachLoss(graph, {kSquaredError, graph.outputs[0]}, data, SessionEvaluator());
  // The loss is w squared, and each element sends back 2^-27.
  EXPECT_EQ(Training(graph, data).WeightsAfter({.optimizer = {"sgd", 0.25}}).at("w").DoubleAt(0),
            0x1p-15);
}

}  // namespace
}  // namespace flatgrad::runtime
