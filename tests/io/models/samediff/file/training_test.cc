#include "graph/stored_training.h"
#include "runtime/transform/training/optimizer.h"
#include "tests/graph/helpers.h"
#include "tests/io/models/samediff/flat_model.h"

namespace flatgrad::importers::samediff {
namespace {

FlatModel ModelWith(absl::string_view updater, absl::string_view more = R"("minimize": true)") {
  FlatModel model;
  model.AddLeaf("w", VarType::Variable, Tensor::FromDoubles({kFloat64, {2}}, {1, -2}));
  model.AddNodes("loss = l2_loss w");
  model.training = absl::StrCat(R"({"updater": {"@class": "org.nd4j.linalg.learning.config.)",
                                updater, "},\r\n", more, "}");
  return model;
}

StoredTraining TrainingOf(const FlatModel& model) { return StoredTrainingOf(model.Read()).value(); }

constexpr char kAdam[] =
    R"(Adam", "learningRate": 0.05, "beta1": 0.8, "beta2": 0.9, "epsilon": 1.0E-8)";

TEST(SameDiffTraining, KeepsTheUpdaterItsStateAndTheRegularisation) {
  FlatModel model = ModelWith(kAdam, R"("minimize": false, "iterationCount": 7, "epochCount": 2,
      "lossVariables": ["loss"], "regularization": [
      {"@class": "a.L1Regularization", "l1": {"@class": "a.FixedSchedule", "value": 0.1}},
      {"@class": "a.L2Regularization", "l2": {"@class": "a.FixedSchedule", "value": 0.2}},
      {"@class": "a.WeightDecay", "coeff": {"@class": "a.FixedSchedule", "value": 0.3}, "applyLR": false}])");
  model.updater_states["w"] = {{"M", Tensor::FromDoubles({kFloat64, {1, 2}}, {3, 4})},
                               {"V", Tensor::FromDoubles({kFloat32, {2}}, {5, 6})}};
  const StoredTraining training = TrainingOf(model);
  const OptimizerSettings& optimizer = training.optimizer;
  EXPECT_EQ(optimizer.name, "adam");
  EXPECT_THAT((std::vector{optimizer.rate, optimizer.beta1, optimizer.beta2, optimizer.epsilon,
                           optimizer.l1, optimizer.l2, optimizer.weight_decay}),
              ElementsAre(0.05, 0.8, 0.9, 1e-8, 0.1, 0.2, 0.3));
  EXPECT_TRUE(training.maximize && training.uncorrected_epsilon && training.decoupled_decay &&
              training.decay_ignores_rate);
  EXPECT_EQ(training.steps, 7);
  EXPECT_EQ(training.epochs, 2);
  // It is the mean of the negated gradient, since the file maximises.
  EXPECT_TRUE(
      training.state.at("mean").at("w").Identical(Tensor::FromDoubles({kFloat64, {2}}, {-3, -4})));
  EXPECT_TRUE(
      training.state.at("square").at("w").Identical(Tensor::FromDoubles({kFloat64, {2}}, {5, 6})));
  EXPECT_EQ(model.Read().losses.size(), 1);
}

// With w as its own gradient, g = w + 0.5 w, and v' = 0.5 v - g. The update is 0.5 v - 1.5 v' and
// then 0.25 w, which for w = {1, -2} and v = {4, 0} comes to {1.5, -5}.
TEST(SameDiffTraining, AddsTheWholeUpdateToMaximise) {
  FlatModel model = ModelWith(R"(Nesterovs", "learningRate": 1, "momentum": 0.5)",
                              R"("minimize": false, "regularization": [
      {"@class": "a.L2Regularization", "l2": {"@class": "a.FixedSchedule", "value": 0.5}},
      {"@class": "a.WeightDecay", "coeff": {"@class": "a.FixedSchedule", "value": 0.25}}])");
  model.updater_states["w"] = {{"V", Tensor::FromDoubles({kFloat64, {2}}, {4, 0})}};
  Graph graph = model.Read();
  const ValueId w = graph.Find("w");
  const runtime::OptimizerStep step =
      runtime::AppendOptimizer(graph, TrainingOf(model), {}, {w}, {w});
  const NamedTensors fed = {{graph.NameOf(step.rate), Tensor::Scalar(kFloat64, 1)},
                            {graph.NameOf(step.steps[0]), Tensor::Scalar(kInt64, 1)}};
  EXPECT_THAT(RunOutputs(graph, {"w.next"}, fed)[0].ToDoubles(), ElementsAre(2.5, -7));
}

TEST(SameDiffTraining, StartsRmsPropFromItsEpsilon) {
  const StoredTraining training =
      TrainingOf(ModelWith(R"(RmsProp", "learningRate": 1, "rmsDecay": 0.5, "epsilon": 0.25)"));
  EXPECT_EQ(training.optimizer.beta2, 0.5);
  EXPECT_THAT(training.state.at("square").at("w").ToDoubles(), ElementsAre(0.25, 0.25));
}

TEST(SameDiffTraining, ReadsSchedules) {
  const auto scheduled = [](absl::string_view schedule) {
    return TrainingOf(ModelWith(absl::StrCat(
                          R"(Sgd", "learningRate": "NaN", "learningRateSchedule": {"@class": "a.)",
                          schedule, "}")))
        .optimizer;
  };
  const OptimizerSettings step = scheduled(
      R"(StepSchedule", "scheduleType": "EPOCH", "initialValue": 3, "decayRate": 0.5, "step": 4)");
  EXPECT_EQ(step.schedule.kind, "step");
  EXPECT_THAT((std::vector{step.rate, step.schedule.factor, step.schedule.period}),
              ElementsAre(3, 0.5, 4));
  EXPECT_TRUE(step.schedule.counts_epochs);
  const OptimizerSettings inverse =
      scheduled(R"(InverseSchedule", "initialValue": 3, "gamma": 0.5, "power": 2)");
  EXPECT_EQ(inverse.schedule.power, -2);
  EXPECT_FALSE(inverse.schedule.counts_epochs);
  const OptimizerSettings table = scheduled(R"(MapSchedule", "values": {"0": 4, "10": 1})");
  EXPECT_EQ(table.rate, 4);
  EXPECT_EQ(table.schedule.table, (std::map<int64_t, double>{{0, 1}, {10, 0.25}}));
}

TEST(SameDiffTraining, StillLoadsAModelWhoseSetUpItCannotFollow) {
  EXPECT_EQ(TrainingOf(ModelWith(R"(AdaBelief")")).unsupported, "the updater AdaBelief");
  EXPECT_THAT(TrainingOf(ModelWith(R"(Sgd", "learningRate": [])")).unsupported,
              ::testing::HasSubstr("learningRate"));
  EXPECT_THAT(TrainingOf(ModelWith("cut")).unsupported, ::testing::HasSubstr("not valid JSON"));
}

TEST(SameDiffTraining, RefusesAStateOfAnotherSize) {
  FlatModel model = ModelWith(kAdam);
  model.updater_states["w"] = {{"M", Tensor::Zeros({kFloat64, {3}})}};
  ExpectRefusal(Guarded([&] { model.Read(); }), {"state for \"w\"", "float64[3]"});
}

}  // namespace
}  // namespace flatgrad::importers::samediff
