// Runs that meet trouble, or that change course, and what is kept of them.
#include <cmath>
#include <filesystem>
#include <numbers>

#include "tests/runtime/train/network.h"

namespace flatgrad::runtime {
namespace {

using ::testing::DoubleNear;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pointwise;

std::vector<double> RatesOf(const TrainOutcome& result) {
  std::vector<double> rates;
  for (const TrainProgress& epoch : result.epochs) rates.push_back(epoch.rate);
  return rates;
}

double HalfWave(double part) { return (1 + std::cos(std::numbers::pi * part)) / 2; }

// It can be read until it is told otherwise.
class Vanishing : public Samples {
 public:
  Vanishing(const Tensor& array, const std::atomic<bool>& is_gone)
      : Samples(array.type()), all_(SamplesOf(array)), is_gone_(is_gone) {}
  void Read(IntSpan samples, std::byte* rows) const override {
    Require(!is_gone_, "it is gone");
    all_->Read(samples, rows);
  }
  bool in_memory() const override { return true; }

 private:
  std::shared_ptr<const Samples> all_;
  const std::atomic<bool>& is_gone_;
};

class Mishaps : public ::testing::Test {
 protected:
  TrainOutcome Outcome(const TrainOptions& options, const NamedTensors& validation = {}) {
    return ValueOrFail(training_.Try(options, validation));
  }
  void ExpectRefused(const TrainOptions& options, const char* words,
                     const NamedTensors& validation = {}) {
    ExpectRefusal(training_.Try(options, validation).status(), {words});
  }

  void KeepCheckpoint() { training_.paths.checkpoint = folder_.Path("run"); }

  ScratchFolder folder_;
  Training training_{Network().Build(), Network().Data(100)};
};

TEST_F(Mishaps, ASchedulesEpochsStartAfterTheWarmUp) {
  TrainOptions options{
      .epochs = 5, .batch = 50, .optimizer = {.rate = 1, .schedule = {"step"}, .warmup_steps = 4}};
  EXPECT_THAT(RatesOf(Outcome(options)), Pointwise(DoubleNear(1e-12), {0.5, 1.0, 1.0, 0.1, 0.01}));
  options.optimizer.warmup_steps = 5;
  options.optimizer.schedule = {.kind = "cosine", .counts_epochs = true, .period = 2};
  EXPECT_THAT(RatesOf(Outcome(options)), Pointwise(DoubleNear(1e-12), {0.4, 0.8, 1.0, 0.5, 0.0}));
}

TEST_F(Mishaps, ACosineKeepsItsPlaceWhenTheBatchChanges) {
  TrainOptions options{.epochs = 2,
                       .batch = 5,
                       .optimizer = {.rate = 1, .schedule = {"cosine"}, .warmup_steps = 20}};
  KeepCheckpoint();
  Outcome(options);
  options.epochs = 5;
  options.batch = 100;
  const std::vector<double> rates = RatesOf(Outcome(options));
  EXPECT_THAT(absl::MakeSpan(rates).subspan(2),
              Pointwise(DoubleNear(1e-12), {HalfWave(0.25), HalfWave(0.5), HalfWave(0.75)}));
}

TEST_F(Mishaps, EachWeightCountsItsOwnStepsAndKeepsItsStateWhileFrozen) {
  StoreTraining({.optimizer = {.name = "adam", .rate = 0.01}}, training_.graph);
  const Graph start = training_.graph;
  const auto train = [&](const char* name, int64_t epochs, double rate) {
    const TrainOptions options{
        .train = {name}, .epochs = epochs, .batch = 100, .optimizer = {.rate = rate}};
    training_.graph = Outcome(options).graph;
  };
  train("w1", 3, 0.01);
  const NamedTensors alone = WeightsOf(training_.graph);
  training_.graph = start;
  for (int round = 0; round < 3; ++round) {
    train("w2", 20, 0);  // It changes nothing but the count.
    train("w1", 1, 0.01);
  }
  ExpectNear(WeightsOf(training_.graph), alone, 1e-12);
}

TEST_F(Mishaps, TheWeightsOutliveTheirData) {
  const NamedTensors wanted = WeightsOf(Outcome({.batch = 50}).graph);
  std::atomic<bool> is_gone = false;
  const Dataset data =
      Dataset::Of(training_.graph, training_.graph.losses,
                  {{"x", std::make_shared<Vanishing>(training_.data["x"], is_gone)},
                   {"labels", SamplesOf(training_.data["labels"])}},
                  nullptr, SessionEvaluator());
  TrainOptions options{.epochs = 3, .batch = 50};
  options.on_epoch = [&](const TrainProgress&) { return is_gone = true; };
  RunFiles none({}, /*peers=*/nullptr);
  const TrainOutcome result = ValueOrFail(Train(training_.graph, data, nullptr, options, none));
  EXPECT_EQ(result.end, TrainEnd::kCutShort);
  ExpectRefusal(result.failure, {"it is gone"});
  ExpectNear(WeightsOf(result.graph), wanted, 0);
}

TEST_F(Mishaps, TheRunOutlivesItsRecords) {
  const std::string lost = folder_.Path("lost");
  std::filesystem::create_directory(lost);
  const NamedTensors wanted = training_.WeightsAfter({.epochs = 3});
  training_.paths = {.metrics = "/dev/full", .report = lost + "/page", .checkpoint = lost + "/run"};
  TrainOptions options{.epochs = 3};
  options.on_step = [&](const TrainProgress&) {
    std::filesystem::remove_all(lost);
    return true;
  };
  ExpectNear(WeightsOf(Outcome(options).graph), wanted, 0);
  EXPECT_THAT(training_.warnings,
              ElementsAre(HasSubstr("lost/run"), HasSubstr("/dev/full"), HasSubstr("lost/page")));
}

TEST_F(Mishaps, TheBestEpochOutlivesDivergence) {
  TrainOptions options{.epochs = 9,
                       .batch = 100,
                       .optimizer = {.name = "sgd",
                                     .rate = 0.5,
                                     .l2 = 0.01,
                                     .schedule = {.kind = "table", .table = {{3, 1e200}}}},
                       .keep_best = true};
  const TrainOutcome result = Outcome(options, training_.data);
  EXPECT_EQ(result.end, TrainEnd::kDiverged);
  EXPECT_EQ(result.best_epoch, 3);
  options.keep_best = false;
  ExpectRefused(options, "training stops");
  options.epochs = 3;
  ExpectNear(WeightsOf(result.graph), training_.WeightsAfter(options), 0);
}

TEST_F(Mishaps, ValidationLeavesOutSamplesThatAreNotFinite) {
  NamedTensors spoilt = Network().Data(11);
  spoilt["x"].Set(5 * 10, NAN);
  const TrainOptions options{.epochs = 3, .keep_best = true};
  const TrainOutcome clean = Outcome(options, Network().Data(10));
  const TrainOutcome result = Outcome(options, spoilt);
  EXPECT_EQ(result.epochs[2].validation_loss, clean.epochs[2].validation_loss);
  EXPECT_EQ(result.best_epoch, clean.best_epoch);
  EXPECT_THAT(training_.warnings, ElementsAre(HasSubstr("1 of the 11 validation samples")));

  // With nothing to go by, the last epoch serves.
  for (int64_t sample = 0; sample < 11; ++sample) spoilt["x"].Set(5 * sample, NAN);
  ExpectNear(WeightsOf(Outcome(options, spoilt).graph), training_.WeightsAfter({.epochs = 3}), 0);
}

TEST_F(Mishaps, ACheckpointKnowsEverySample) {
  KeepCheckpoint();
  Outcome({});
  Tensor& labels = training_.data["labels"];
  labels.Set(98, static_cast<double>((labels.IntAt(98) + 1) % 3));
  ExpectRefused({.epochs = 2}, "other data");
}

TEST_F(Mishaps, TwoRunsCannotShareACheckpoint) {
  KeepCheckpoint();
  TrainOptions options{.batch = 100};
  options.on_step = [&](const TrainProgress&) {
    ExpectRefused({}, "another run is using it");
    return true;
  };
  Outcome(options);
  EXPECT_THAT(folder_.List(), ElementsAre("run"));
}

TEST_F(Mishaps, AFinishedCheckpointPassesOnlyForItsOwnRun) {
  const NamedTensors held_out = Network().Data(7);
  // Each step climbs, so the first epoch is the best.
  StoreTraining({.optimizer = {"sgd", 0.1}, .maximize = true}, training_.graph);
  KeepCheckpoint();
  const TrainOptions options{.epochs = 4};
  const NamedTensors first = WeightsOf(Outcome(options, training_.data).graph);
  const auto expect = [&](const std::function<void(TrainOptions&)>& change, const char* words) {
    TrainOptions other = options;
    change(other);
    ExpectRefused(other, words, training_.data);
  };
  expect([](TrainOptions& other) { other.optimizer.rate = 0.2; }, "finished run");
  expect([](TrainOptions& other) { other.batch = 8; }, "finished run");
  expect([](TrainOptions& other) { other.clip_norm = 1; }, "finished run");
  expect([](TrainOptions& other) { other.keep_best = true; }, "did not keep");
  expect([](TrainOptions& other) { other.patience = 1; }, "ends this run with epoch 2");
  ExpectRefused(options, "other validation data", held_out);
  ExpectNear(WeightsOf(Outcome(options, training_.data).graph), first, 0);
  EXPECT_THAT(training_.warnings, IsEmpty());
  training_.graph.metadata.erase("training.maximize");
  ExpectRefused(options, "another training set-up", training_.data);
}

}  // namespace
}  // namespace flatgrad::runtime
