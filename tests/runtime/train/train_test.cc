// Whole runs: modes, stored set-ups, validation and checkpoints.
#include <cmath>

#include "graph/metadata.h"
#include "runtime/train/records/records.h"
#include "runtime/train/step/learning_rate.h"
#include "tests/runtime/train/network.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;

Tensor Vector(const std::vector<double>& values) {
  return Tensor::FromDoubles({kFloat64, {std::ssize(values)}}, values);
}

// loss = sum(layer(x) * w), for x of `columns`.
Graph Scaled(int64_t columns, const std::function<std::string(GraphBuilder&)>& layer) {
  GraphBuilder builder;
  builder.Input("x", kFloat64, Shape{kAnySize, columns});
  builder.Parameter("w", Tensor::Zeros({kFloat64, {columns}}));
  builder.Loss(builder.Apply("reduce_sum", {builder.Apply("multiply", {layer(builder), "w"})}));
  return ValueOrFail(std::move(builder).Build());
}

// A function of one node.
void AddFunction(GraphBuilder& builder, const char* op, GraphBuilder::Names inputs) {
  GraphBuilder function("layer");
  for (const absl::string_view input : inputs) {
    if (!input.empty()) function.Input(input);
  }
  function.Output(function.Apply(op, inputs));
  builder.AddFunction(ValueOrFail(std::move(function).Build()));
}

TEST(Modes, DropoutDrawsAnewForEachStepAndCallAndOnlyWhereItShould) {
  Training training(Scaled(4000,
                           [](GraphBuilder& builder) {
                             AddFunction(builder, "dropout", {"a"});
                             return builder.Apply("layer", {builder.Apply("layer", {"x"})});
                           }),
                    {{"x", Tensor::FromDoubles({kFloat64, {1, 4000}}, std::vector(4000, 1.0))}});
  TrainOptions options{.epochs = 2, .optimizer = {"sgd", 1}};
  const auto part_with = [&](double value) {
    return static_cast<double>(
               std::ranges::count(training.WeightsAfter(options).at("w").ToDoubles(), value)) /
           4000;
  };
  // An element passes both calls once in four steps, and then counts fourfold.
  EXPECT_NEAR(part_with(0), 9.0 / 16, 0.03);
  EXPECT_NEAR(part_with(-8), 1.0 / 16, 0.02);
  const TrainOutcome result = ValueOrFail(training.Try(options, training.data));
  double sum = 0;
  for (const double w : WeightsOf(result.graph).at("w").ToDoubles()) sum += w;
  EXPECT_EQ(result.epochs[1].validation_loss, sum);

  training.graph.metadata[metadata::kImportedFrom] = "ONNX";
  EXPECT_EQ(part_with(-2), 1);
  options.training_mode = true;
  EXPECT_NEAR(part_with(0), 9.0 / 16, 0.03);
  training.graph.metadata.clear();
  options.training_mode = false;
  EXPECT_EQ(part_with(-2), 1);
}

TEST(Modes, DropoutDrawsAnewForEachIterationOfALoop) {
  const auto twice = [](GraphBuilder& builder) {
    AddFunction(builder, "dropout", {"a"});
    GraphBuilder body("body");
    body.Output(body.Apply("layer", {body.Input("a")}));
    builder.AddFunction(ValueOrFail(std::move(body).Build()));
    return builder.Apply(
        "while",
        {builder.Constant("n", Tensor::Scalar(kInt64, 2)), builder.Apply("add", {"x", "w"})}, "",
        {{"body", "body"}});
  };
  Training training(Scaled(4000, twice), {{"x", Tensor::Zeros({kFloat64, {1, 4000}})}});
  SetWeights(training.graph, {{"w", Vector(std::vector(4000, 1.0))}});
  const auto count_of = [&](double value, int64_t epochs) {
    return std::ranges::count(
        training.WeightsAfter({.epochs = epochs, .optimizer = {"sgd", 0.0625}}).at("w").ToDoubles(),
        value);
  };
  // The gradient is 8 w where both iterations keep an element, if the backward pass agrees, or else
  // 0.
  EXPECT_NEAR(count_of(0.5, 1), 1000, 110);
  EXPECT_EQ(count_of(0.5, 1) + count_of(1, 1), 4000);
  EXPECT_NEAR(count_of(0.25, 2), 250, 60);
  EXPECT_THAT(training.warnings, ::testing::IsEmpty());
  EXPECT_THAT(training.Try({.max_iterations = 1}).status().ToString(), HasSubstr("iteration"));
}

TEST(Modes, BatchNormTracksTheMeanAndTheUnbiasedVariance) {
  Training training(Scaled(1,
                           [](GraphBuilder& builder) {
                             AddFunction(builder, "batch_norm", {"a", "", "", "m", "v"});
                             return builder.Apply("layer",
                                                  {"x", builder.Parameter("mean", Vector({0})),
                                                   builder.Parameter("variance", Vector({1}))});
                           }),
                    {{"x", Vector({1, 5, 10, 12}).Reshaped({4, 1})}});
  ExpectNear(training.WeightsAfter({.batch = 2, .shuffle = false, .optimizer = {"sgd"}}),
             {{"w", Vector({0})},
              {"mean", Vector({0.3 * 0.9 + 1.1})},
              {"variance", Vector({1.7 * 0.9 + 0.2})}},
             1e-12);
  EXPECT_EQ(training.WeightsAfter({.training_mode = false}).at("mean").DoubleAt(0), 0);
}

// One sample, so that the gradient of w is always 2.
Training Stored(const StoredTraining& stored) {
  Graph graph = Scaled(1, [](GraphBuilder&) { return "x"; });
  SetWeights(graph, {{"w", Vector({1})}});
  StoreTraining(stored, graph);
  return {graph, {{"x", Vector({2}).Reshaped({1, 1})}}};
}

TEST(StoredTraining, IsTheDefaultAndFlagsOverrideIt) {
  Training training = Stored({.optimizer = {.name = "nesterov",
                                            .rate = 0.25,
                                            .momentum = 0.5,
                                            .l1 = 1,
                                            .l2 = 3,
                                            .weight_decay = 0.5},
                              .rate_in_velocity = true,
                              .decoupled_decay = true,
                              .state = {{"velocity", {{"w", Vector({-1})}}}}});
  const auto w_after = [&](const OptimizerSettings& given) {
    return training.WeightsAfter({.optimizer = given}).at("w").DoubleAt(0);
  };
  // g = 2 + 1 + 3, v = -0.5 - 1.5, and the update is 0.5 * -1 - 1.5 * v, plus the decay.
  EXPECT_EQ(w_after({}), 1 - 2.5 - 0.125);
  EXPECT_EQ(w_after({.name = "nesterov", .weight_decay = 0}), 1 - 2.5);
  EXPECT_EQ(w_after({.name = "sgd", .rate = 1, .l1 = 0}), 1 - 5 - 0.5);
  ExpectRefusal(Stored({.unsupported = "the updater X"}).Try({}).status(),
                {"updater X", "--optimizer"});
  training.graph.metadata["training.lr"] = "fast";
  ExpectRefusal(training.Try({}).status(), {"training.lr", "\"fast\""});
}

TEST(StoredTraining, GoesOnInTheTrainedGraph) {
  Training training =
      Stored({.optimizer = {.name = "adam",
                            .rate = 0.1,
                            .l2 = 1,
                            .schedule = {.kind = "table", .table = {{1, 0.5}, {3, 0.1}}}}});
  const NamedTensors at_once = training.WeightsAfter({.epochs = 5});
  training.graph = ValueOrFail(training.Try({.epochs = 2})).graph;
  EXPECT_EQ(StoredTrainingOf(training.graph)->steps, 2);
  ExpectNear(training.WeightsAfter({.epochs = 3}), at_once, 0);
}

TEST(LearningRate, FollowsTheStoredKinds) {
  const auto rate_at = [](const RateSchedule& schedule, int64_t step) {
    return LearningRate({.rate = 2, .schedule = schedule}, {}).After({step});
  };
  EXPECT_EQ(rate_at({.kind = "power", .factor = 0.5, .power = -2}, 2), 0.5);
  EXPECT_EQ(rate_at({.kind = "power", .period = 2, .factor = 0.5}, 2), 0);
  EXPECT_NEAR(rate_at({.kind = "sigmoid", .period = 5, .factor = std::log(3)}, 6), 1.5, 1e-15);
  EXPECT_EQ(rate_at({.kind = "table", .table = {{2, 3}, {5, 4}}}, 1), 2);
  EXPECT_EQ(rate_at({.kind = "table", .table = {{2, 3}, {5, 4}}}, 4), 6);
}

TEST(Train, RefusesBadOptions) {
  Training training(Network().Build(), Network().Data(4));
  const auto expect = [&](const TrainOptions& options, const char* words) {
    ExpectRefusal(training.Try(options).status(), {words});
  };
  expect({.optimizer = {"adan"}}, "\"adan\"");
  expect({.optimizer = {.rate = NAN}}, "rate is nan");
  expect({.optimizer = {.momentum = 0.5}}, "adam has no momentum");
  expect({.optimizer = {.beta2 = 1}}, "below 1");
  expect({.optimizer = {.schedule = {"wave"}}}, "\"wave\"");
  expect({.validation_split = 0.99}, "leaves none");
  expect({.patience = 2}, "validate on");
}

TEST(Train, StopsEarlyAndKeepsTheBest) {
  Training training(Network().Build(), Network().Data(40));  // Random labels, which it overfits.
  TrainOptions options{.epochs = 500,
                       .batch = 8,
                       .optimizer = {.rate = 0.02},
                       .validation_split = 0.25,
                       .patience = 3,
                       .keep_best = true};
  const TrainOutcome result = ValueOrFail(training.Try(options));
  EXPECT_EQ(training.start.samples, 30);
  EXPECT_EQ(result.end, TrainEnd::kOutOfPatience);
  EXPECT_EQ(result.epochs.size(), result.best_epoch + 3);
  EXPECT_EQ(std::ranges::min(result.epochs, {}, &TrainProgress::validation_loss).epoch,
            result.best_epoch);
  options.epochs = result.best_epoch;
  options.keep_best = false;
  ExpectNear(WeightsOf(result.graph), training.WeightsAfter(options), 0);
}

TEST(Train, NeverTrainsOnWhatItHoldsOut) {
  Tensor one_each = Tensor::Zeros({kFloat64, {20, 20}});
  for (int64_t i = 0; i < 20; ++i) one_each.Set(21 * i, 1);
  Training training(Scaled(20, [](GraphBuilder&) { return "x"; }), {{"x", one_each}});
  const TrainOutcome result = ValueOrFail(
      training.Try({.epochs = 3, .batch = 4, .optimizer = {"sgd", 1}, .validation_split = 0.3}));
  EXPECT_EQ(std::ranges::count(WeightsOf(result.graph).at("w").ToDoubles(), -3), 14);
  EXPECT_EQ(result.epochs[2].validation_loss, 0);
}

TEST(LossCurve, HalvesItsPointsAndLosesNoStep) {
  LossCurve curve;
  for (int64_t step = 1; step <= 1030; ++step) curve.Add(step, 1);
  std::vector<double> wanted(257, 4);
  wanted.push_back(2);
  EXPECT_EQ(curve.sums, wanted);
}

class Checkpoints : public ::testing::Test {
 protected:
  Checkpoints() {
    training_.paths = {.metrics = folder_.Path("metrics"), .checkpoint = folder_.Path("run")};
  }

  static std::string Noisy(GraphBuilder& builder, const std::string& h) {
    builder.Parameter("mean", {kFloat64, {7}}, "zeros");
    builder.Parameter("variance", {kFloat64, {7}}, "ones");
    return builder.Apply("dropout", {builder.Apply("batch_norm", {h, "", "", "mean", "variance"})});
  }

  // Also expects the file to stay as it is.
  void ExpectRefused(const std::vector<std::string>& words) {
    const std::string before = ContentsOf(training_.paths.checkpoint);
    ExpectRefusal(training_.Try(options_).status(), words);
    EXPECT_TRUE(ContentsOf(training_.paths.checkpoint) == before);
  }

  ScratchFolder folder_;
  Training training_{Network{.between = Noisy}.Build(), Network().Data(24)};
  TrainOptions options_{.epochs = 4,
                        .batch = 6,
                        .optimizer = {.rate = 0.1, .schedule = {"cosine"}, .warmup_steps = 2},
                        .validation_split = 0.25,
                        .keep_best = true};
};

TEST_F(Checkpoints, ResumeAfterEveryStepWithTheSameBits) {
  const TrainOutcome alone = ValueOrFail(training_.Try(options_));
  std::filesystem::remove(training_.paths.checkpoint);
  std::atomic<bool> cancelled = false;
  options_.cancelled = &cancelled;
  options_.on_step = [&](const TrainProgress&) { return cancelled = true; };
  TrainOutcome result{.end = TrainEnd::kStopped};
  int runs = 0;
  for (; result.end == TrainEnd::kStopped; ++runs) {
    cancelled = false;
    result = ValueOrFail(training_.Try(options_));
  }
  EXPECT_EQ(runs, 13);
  ExpectNear(WeightsOf(result.graph), WeightsOf(alone.graph), 0);
  EXPECT_EQ(result.best_epoch, alone.best_epoch);
  EXPECT_EQ(result.epochs[3].loss, alone.epochs[3].loss);
  EXPECT_EQ(result.epochs[3].validation_loss, alone.epochs[3].validation_loss);
  EXPECT_EQ(std::ranges::count(ContentsOf(training_.paths.metrics), '\n'), 4);
  EXPECT_THAT(training_.warnings, ::testing::IsEmpty());
}

TEST_F(Checkpoints, RefuseAnyDamage) {
  training_.WeightsAfter(options_);
  const std::string whole = ContentsOf(training_.paths.checkpoint);
  for (size_t place = 0; place < whole.size(); place += 1 + place) {
    std::string flipped = whole;
    flipped[whole.size() - 1 - place] ^= 1;
    folder_.Write("run", flipped);
    ExpectRefused({training_.paths.checkpoint, "damaged"});
    folder_.Write("run", whole.substr(0, place));
    ExpectRefused({training_.paths.checkpoint, "damaged"});
  }
}

TEST_F(Checkpoints, RefuseAnotherRunAndWarnOfOtherSettings) {
  training_.WeightsAfter(options_);
  const auto expect = [&](const std::function<void()>& change, const char* words) {
    const Training training = training_;
    const TrainOptions options = options_;
    change();
    ExpectRefused({words});
    training_ = training;
    options_ = options;
  };
  expect([&] { training_.graph.nodes[1].op = "sigmoid"; }, "another model");
  expect([&] { SetWeights(training_.graph, {{"b2", Vector({1, 2, 3})}}); }, "other weights");
  expect([&] { training_.data["x"] = Random(kFloat64, {24, 5}, 9); }, "other data");
  expect([&] { options_.seed = 1; }, "seed \"0\"");
  expect([&] { options_.optimizer.name = "sgd"; }, "optimizer \"adam\"");
  expect([&] { options_.freeze = {"w1"}; }, "other parameters");
  expect([&] { options_.epochs = 3; }, "epoch 4");
  options_.epochs = 5;
  options_.optimizer.rate = 0.5;
  EXPECT_EQ(ValueOrFail(training_.Try(options_)).steps, 15);
  EXPECT_EQ(training_.start.resumed_steps, 12);
  EXPECT_THAT(training_.warnings, ElementsAre(HasSubstr("rate 0.1")));
}

}  // namespace
}  // namespace flatgrad::runtime
