#include <filesystem>
#include <fstream>

#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Key;

Floats WeightsOf(const Model& model) { return FloatsOf(model.parameters().at("w")); }

TEST(Trainer, StepsOnBatchesOfAnySizeAndSurvivesBadOnes) {
  Trainer trainer = Must(Trainer::Create(Line(), {{"optimizer", "sgd"}, {"lr", 0.5}}));
  EXPECT_ERROR(trainer.Step({{"x", Vector({1, 2})}, {"target", Vector({0, 0})}}), "declared as");
  EXPECT_EQ(Must(trainer.Step(LineInputs())), 4.25);
  const Model first = Must(trainer.model());
  EXPECT_THAT(WeightsOf(first), ElementsAre(5, 5.5));

  const Array x = {Floats{1, 0}, {1, 2}};
  EXPECT_ERROR(trainer.Step({{"x", x}}), "no array is given for input \"target\"");
  EXPECT_ERROR(trainer.Step({{"x", x}, {"target", Vector({0, 0})}}), "samples");
  EXPECT_ERROR(trainer.Step({{"x", x}, {"target", Vector({NAN})}}), "NaN");
  const Array whole_number = {std::vector<int>{1}, {1}};
  EXPECT_EQ(Must(trainer.Step({{"x", x}, {"target", whole_number}}, {{"lr", 0.25}})), 16);
  EXPECT_THAT(WeightsOf(Must(trainer.model())), ElementsAre(3, 5.5));
  EXPECT_THAT(WeightsOf(first), ElementsAre(5, 5.5));
}

TEST(Trainer, GivesTheBitsOfTrain) {
  const Options step = {{"optimizer", "adamw"}, {"lr", 0.1},
                        {"clip_norm", 2.0},     {"warmup", 2},
                        {"schedule", "cosine"}, {"decay_steps", 5}};
  Options run = {{"epochs", 6}, {"shuffle", false}};
  run.insert(step.begin(), step.end());
  Trainer trainer = Must(Trainer::Create(Line(), step));
  for (int count = 0; count < 6; ++count) Must(trainer.Step(LineInputs()));
  EXPECT_EQ(WeightsOf(Must(trainer.model())),
            WeightsOf(Must(Train(Line(), LineInputs(), run)).model));
  EXPECT_ERROR(Trainer::Create(Line(), {{"schedule", "cosine"}}), "decay_steps");
}

TEST(Train, StopsWhenItsCallbackSaysSoAndResumesFromItsCheckpoint) {
  const std::string path = testing::TempDir() + "api-checkpoint";
  std::filesystem::remove_all(path);
  Options options = {{"epochs", 4}, {"batch", 1}};
  const TrainResult whole = Must(Train(Line(), LineInputs(), options));
  options.emplace("checkpoint", path);
  EXPECT_TRUE(Must(Train(Line(), LineInputs(), options, [](const Progress& now) {
                return now.step < 3;
              })).stopped);
  int steps = 0;
  const TrainResult resumed = Must(Train(Line(), LineInputs(), options, [&](const Progress& now) {
    steps += now.epoch_done ? 0 : 1;
    return true;
  }));
  EXPECT_EQ(steps, 5);
  EXPECT_EQ(resumed.epochs.size(), 4);
  EXPECT_EQ(WeightsOf(resumed.model), WeightsOf(whole.model));
}

// Two layers with no loss, from two numbers to two.
Model Layers() {
  Builder net;
  std::string value = net.Input("x", ElementType::kFloat32, {-1, 2});
  for (const char* name : {"body", "head"}) {
    value = net.Apply("matmul", {value, net.Parameter(name, {Floats{1, 0, 0, 1}, {2, 2}})});
  }
  net.Output(value);
  return Must(net.Build());
}

TEST(Train, AttachesALossAndSavesOnlyWhatItTrained) {
  const Arrays data = {{"x", {Floats{1, 0, 0, 1}, {2, 2}}},
                       {"labels", {Floats{0, 2, 3, 0}, {2, 2}}}};
  const Options options = {{"attach", "squared-error"},
                           {"freeze", "body"},
                           {"optimizer", "sgd"},
                           {"lr", 1},
                           {"epochs", 40},
                           {"validate", data}};
  const TrainResult trained = Must(Train(Layers(), data, options));
  EXPECT_LT(trained.epochs.back().validation_loss, 1e-9);
  const std::string path = testing::TempDir() + "api-head.safetensors";
  ASSERT_TRUE(trained.model.Save(path, {{"only_trained", true}}).ok());
  const Arrays saved = Must(LoadArrays(path));
  EXPECT_THAT(saved, ElementsAre(Key("head")));
  const Arrays results =
      Must(Must(Layers().WithWeights(saved)).Run({{"x", {Floats{1, 1}, {1, 2}}}}));
  EXPECT_THAT(FloatsOf(results.begin()->second),
              ElementsAre(FloatNear(3, 1e-4), FloatNear(2, 1e-4)));
}

TEST(Train, SavesBatchNormsStatisticsAmongTheWeights) {
  Builder net;
  const std::string y = net.Apply(
      "batch_norm",
      {net.Input("x", ElementType::kFloat32, {-1, 1}), net.Parameter("scale", Vector({1})), "",
       net.Constant("mean", Vector({0})), net.Constant("variance", Vector({1}))});
  net.Loss(net.Apply("reduce_mean", {y}));
  const Model model = Must(Train(Must(net.Build()), {{"x", {Floats{9, 11}, {2, 1}}}})).model;
  const std::string path = testing::TempDir() + "api-norm.npz";
  ASSERT_TRUE(model.Save(path).ok());
  // A tenth of the way to the batch's mean.
  EXPECT_THAT(FloatsOf(Must(LoadArrays(path)).at("mean")), ElementsAre(FloatNear(1, 1e-6)));
}

TEST(Train, LearnsFromATableAndPredictsItsWords) {
  const std::string path = testing::TempDir() + "api-table.csv";
  std::ofstream(path) << "height;width;form\n9;1,5;tall\n8;2;tall\n1;7;wide\n2,5;9;wide\n";
  const Model model =
      Must(Train(Layers(), {}, {{"data", path}, {"epochs", 30}, {"lr", 0.1}})).model;
  std::ofstream(path) << "height,width\n1,8\n7,1\n";
  const Predictions predictions = Must(Predict(model, {path}));
  ASSERT_EQ(predictions.answers.size(), 2);
  EXPECT_EQ(predictions.answers[0].label, "wide");
  EXPECT_EQ(predictions.answers[1].label, "tall");
  EXPECT_ERROR(Predict(model, {path}, {{"memory_limit", 10}}), "RESOURCE_EXHAUSTED");
  EXPECT_TRUE(Predict(model, {path}, {{"memory_limit", 1 << 20}, {"max_iterations", 1}}).ok());
}

}  // namespace
}  // namespace flatgrad
