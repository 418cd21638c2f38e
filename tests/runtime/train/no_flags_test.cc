// What a run chooses for a pretrained model whose user names no optimizer and no rate.
#include <cmath>
#include <numeric>

#include "graph/metadata.h"
#include "io/runs/run_files.h"
#include "runtime/train/tuning/learnt_weights.h"
#include "tests/runtime/train/network.h"

namespace flatgrad::runtime {
namespace {

using ::testing::HasSubstr;

Network Wide() { return {.features = 32, .hidden = 48}; }

constexpr int64_t kSamples = 96;

// Each class is the largest of the first three features. The inputs are `size` times too large,
// and the first layer, whose first three rows stand out, makes up for that.
Training Pretrained(double size = 1, int64_t batch = kAnySize, Network network = Wide()) {
  network.batch = batch;
  Graph graph = network.Build();
  graph.metadata[metadata::kImportedFrom] = "ONNX";
  Tensor first = Random(kFloat64, {32, 48}, 1);
  for (int64_t i = 0; i < first.size(); ++i) {
    first.Set(i, first.DoubleAt(i) * (i < 3 * 48 ? 1 : 0.02) / size);
  }
  SetWeights(graph, {{"w1", first}});
  NamedTensors data = network.Data(kSamples);
  data["x"] = Random(kFloat64, {kSamples, 32}, 5, size);
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    const double* row = data["x"].data<double>() + 32 * sample;
    data["labels"].Set(sample, static_cast<double>(std::max_element(row, row + 3) - row));
  }
  return {graph, data};
}

TEST(LooksLearnt, IsFalseOfFreshDrawsAndTrueOfUnevenRows) {
  for (uint64_t key = 0; key < 50; ++key) {
    EXPECT_FALSE(LooksLearnt(Random(kFloat32, {8 + static_cast<int64_t>(key), 4, 3, 3}, key)));
  }
  EXPECT_FALSE(LooksLearnt(Tensor::Zeros({kFloat32, {9, 9}})));
  EXPECT_TRUE(LooksLearnt(WeightsOf(Pretrained().graph).at("w1")));
}

TEST(NoFlags, FitsTheLastLayerAndSuitsTheRateToTheWeightsScale) {
  for (const int64_t batch : {kAnySize, int64_t{1}, int64_t{24}}) {
    Training training = Pretrained(1000, batch);
    const TrainOutcome result =
        ValueOrFail(training.Try({.epochs = 2, .batch_is_default = true}, training.data));
    EXPECT_THAT(training.start.fine_tuning, HasSubstr("fitted first"));
    EXPECT_GT(result.epochs[1].accuracy, 0.9);
    // Most of the first layer's weights are below 2e-5, and Adam's usual rate would wipe them out.
    EXPECT_LT(result.epochs[0].rate, 2e-5);
    EXPECT_EQ(training.start.batch, batch == 24 ? training.start.slice_size : 8);
  }
}

TEST(NoFlags, ChoosesTheSameForAModelWithDropoutThatIsOff) {
  Network network = Wide();
  network.between = [](GraphBuilder& b, const std::string& h) { return b.Apply("dropout", {h}); };
  Training training = Pretrained(1000, kAnySize, network);
  ExpectNear(training.WeightsAfter({}), Pretrained(1000).WeightsAfter({}), 1e-12);
  EXPECT_THAT(training.warnings, ::testing::IsEmpty());
}

TEST(NoFlags, IsGentlerWhereTheDataLacksAClass) {
  Training training = Pretrained();
  training.graph = ValueOrFail(training.Try({.epochs = 30, .optimizer = {.rate = 0.01}})).graph;
  std::vector<int64_t> kept(kSamples);
  std::iota(kept.begin(), kept.end(), 0);
  std::erase_if(kept, [&](int64_t sample) { return training.data["labels"].IntAt(sample) == 2; });
  const NamedTensors all = training.data;
  for (auto& [name, array] : training.data) array = SamplesOf(array)->Take(kept);
  const TrainOutcome result = ValueOrFail(training.Try({.epochs = 3}, all));
  EXPECT_LE(result.epochs[1].rate, 1e-4);
  EXPECT_EQ(result.epochs[2].accuracy, 1);
}

TEST(NoFlags, KeepsALastLayerThatKnowsItsTask) {
  Training training = Pretrained();
  training.graph = ValueOrFail(training.Try({.epochs = 30, .optimizer = {.rate = 0.01}})).graph;
  const double before = training.Accuracy();
  const TrainOutcome result = ValueOrFail(training.Try({}, training.data));
  EXPECT_THAT(training.start.fine_tuning, ::testing::StartsWith("rate "));
  EXPECT_GE(result.epochs[0].accuracy, before);
}

TEST(NoFlags, LeavesAloneWhatTheUserGaveAndWhatHasLearntNothing) {
  const auto expect_plain = [](Training training, TrainOptions options) {
    options.batch_is_default = true;
    const NamedTensors imported = training.WeightsAfter(options);
    training.graph.metadata.clear();
    ExpectNear(imported, training.WeightsAfter(options), 0);
  };
  expect_plain(Pretrained(), {.optimizer = {"adam"}});
  expect_plain(Pretrained(), {.optimizer = {.rate = 0.1}});
  Training untrained = Pretrained();
  SetWeights(untrained.graph, WeightsOf(Wide().Build()));
  expect_plain(untrained, {});
  // A bias that holds the classes' shares already beats the blank loss.
  for (int64_t i = 2; i < kSamples; ++i) untrained.data["labels"].Set(i, 0);
  for (const int64_t i : {0, 1}) untrained.data["labels"].Set(i, 1 + static_cast<double>(i));
  SetWeights(untrained.graph, {{"b2", Tensor::FromDoubles({kFloat64, {3}}, {2, 0, 0})}});
  expect_plain(untrained, {});

  Training training = Pretrained();
  const TrainOutcome result = ValueOrFail(training.Try(
      {.epochs = 2, .batch = 48, .optimizer = {.schedule = {"constant"}, .warmup_steps = 0}}));
  EXPECT_EQ(result.steps, 4);
  EXPECT_EQ(result.epochs[0].rate, result.epochs[1].rate);
}

TEST(NoFlags, ExtendsAFinishedRunWithTheBitsOfALongerOne) {
  const ScratchFolder folder;
  Training training = Pretrained(100);
  TrainOptions options{.epochs = 3, .batch_is_default = true};
  const NamedTensors at_once = training.WeightsAfter(options);
  training.paths.checkpoint = folder.Path("run");
  options.epochs = 1;
  training.WeightsAfter(options);
  options.epochs = 3;
  ExpectNear(training.WeightsAfter(options), at_once, 0);
  EXPECT_THAT(training.warnings, ::testing::IsEmpty());
}

TEST(NoFlags, ARunOfRelease1GoesOnWithItsOwnSettingsAndTensors) {
  const ScratchFolder folder;
  Training training = Pretrained();
  TrainOptions old{.freeze = {"b1"}, .epochs = 3, .optimizer = {"adam"}};
  SetWeights(training.graph, {{"b1", Tensor::Zeros({kFloat64, {48}})}});  // As if it was dropped.
  const NamedTensors at_once = training.WeightsAfter(old);
  old.epochs = 1;
  training.paths.checkpoint = folder.Path("run");
  training.WeightsAfter(old);
  Checkpoint checkpoint = ReadCheckpoint(SharedBytes::Own(ContentsOf(training.paths.checkpoint)));
  checkpoint.facts.erase(kAllData);
  checkpoint.facts["nodes"] = "as they were read then";
  WriteFile(training.paths.checkpoint, {},
            [&](ByteSink sink) { WriteCheckpoint(checkpoint, sink); });

  TrainOptions options{.epochs = 2, .batch_is_default = true};
  training.WeightsAfter(options);
  options.epochs = 3;
  ExpectNear(training.WeightsAfter(options), at_once, 0);
  EXPECT_THAT(training.warnings, ElementsAre(HasSubstr("flatgrad 1.0")));
}

}  // namespace
}  // namespace flatgrad::runtime
