// Training loses no file, no state and no warning.
#include <cmath>
#include <fstream>

#include "flatgrad/c_api.h"
#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

constexpr char kStoresAdam[] = R"({
  "inputs": [{"name": "x", "dtype": "float32", "shape": [-1]}],
  "parameters": [{"name": "w", "dtype": "float32", "shape": [1], "values": [3]}],
  "nodes": [{"op": "multiply", "inputs": ["x", "w"], "outputs": ["y"]},
            {"op": "square", "inputs": ["y"], "outputs": ["square"]},
            {"op": "reduce_mean", "inputs": ["square"], "outputs": ["loss"]}],
  "outputs": ["loss"], "metadata": {"training.lr": "0.5", "training.warmup": "4"}})";

std::string Written(const std::string& name, const std::string& text) {
  std::string path = testing::TempDir() + name;
  std::ofstream(path) << text;
  return path;
}

Floats WeightOf(const Model& model) { return FloatsOf(model.parameters().at("w")); }

Model AfterSteps(const Model& model, int steps) {
  Trainer trainer = Must(Trainer::Create(model));
  for (int step = 0; step < steps; ++step) Must(trainer.Step({{"x", Vector({1, 2})}}));
  return Must(trainer.model());
}

TEST(Trainer, HandsOnItsOptimizersState) {
  const Model model = Must(Model::Load(Written("api-stores-adam.json", kStoresAdam)));
  EXPECT_EQ(WeightOf(AfterSteps(AfterSteps(model, 2), 4)), WeightOf(AfterSteps(model, 6)));
}

TEST(Train, WritesOverNeitherTheModelNorTheData) {
  const std::string path = Written("api-spared.json", kStoresAdam);
  const std::string data = testing::TempDir() + "api-spared.npz";
  ASSERT_TRUE(SaveArrays({{"x", Vector({1, 2})}}, data).ok());
  const Model model = Must(Model::Load(path));
  for (const char* record : {"metrics", "report", "checkpoint"}) {
    for (const std::string& victim : {path, data}) {
      EXPECT_ERROR(Train(model, {}, {{"data", data}, {record, victim}}), "also an input");
    }
  }
  EXPECT_ERROR(Must(Train(model, {}, {{"data", data}})).model.Save(data), "also an input");
}

// The gradient is 2w for x = 1, so a step at this rate halves w.
Options Halving() {
  return {{"optimizer", "sgd"}, {"lr", 0.25}, {"warmup", 0}, {"batch", 1}, {"shuffle", false}};
}

TEST(Train, LeavesTheStepsBeforeABadSample) {
  const Model model = Must(Model::Load(Written("api-bad-sample.json", kStoresAdam)));
  std::optional<Model> unfinished;
  EXPECT_ERROR(Train(model, {{"x", Vector({NAN, 1})}}, Halving(), nullptr, &unfinished), "NaN");
  EXPECT_FALSE(unfinished);
  EXPECT_ERROR(Train(model, {{"x", Vector({1, 1, NAN})}}, Halving(), nullptr, &unfinished), "NaN");
  EXPECT_EQ(WeightOf(unfinished.value_or(model)), Floats{0.75});
}

TEST(Train, LeavesTheStepsBeforeACallbackThrows) {
  const Model model = Must(Model::Load(Written("api-throws.json", kStoresAdam)));
  const auto fail = [](const Progress&) -> bool { throw std::runtime_error("no log"); };
  std::optional<Model> unfinished;
  EXPECT_ERROR(Train(model, {{"x", Vector({1, 1})}}, Halving(), fail, &unfinished), "no log");
  EXPECT_EQ(WeightOf(unfinished.value_or(model)), Floats{1.5});
}

TEST(Train, LeavesThoseStepsInAnErrorOfC) {
  flatgrad_model* model = nullptr;
  ASSERT_EQ(flatgrad_load(Written("api-c-error.json", kStoresAdam).c_str(), nullptr, &model),
            nullptr);
  const std::string data = testing::TempDir() + "api-c-error.npz";
  ASSERT_TRUE(SaveArrays({{"x", Vector({1, NAN})}}, data).ok());
  const flatgrad_option options[] = {FLATGRAD_STRING("data", data.c_str()),
                                     FLATGRAD_INT("batch", 1),
                                     FLATGRAD_BOOL("shuffle", 0),
                                     {}};
  flatgrad_train_result* result = nullptr;
  flatgrad_error* error = flatgrad_train(model, nullptr, options, nullptr, nullptr, &result);
  flatgrad_model_free(model);
  flatgrad_results* weights = nullptr;
  ASSERT_EQ(flatgrad_parameters(flatgrad_error_unfinished(error), &weights), nullptr);
  flatgrad_error_free(error);
  // Adam's first step is as long as the rate, which is a quarter of the way up.
  EXPECT_FLOAT_EQ(*static_cast<float*>(flatgrad_results_find(weights, "w")->data), 3 - 0.125);
  flatgrad_results_free(weights);
}

TEST(Train, ReturnsTheBestEpochAfterDivergence) {
  const Model model = Must(Model::Load(Written("api-diverges.json", kStoresAdam)));
  const Arrays data = {{"x", Vector({1})}};
  const TrainResult result = Must(Train(model, data,
                                        {{"validate", data},
                                         {"keep_best", true},
                                         {"epochs", 99},
                                         {"optimizer", "sgd"},
                                         {"lr", 0.25},
                                         {"warmup", 0},
                                         {"schedule", "step"},
                                         {"decay_factor", 100}}));
  EXPECT_TRUE(result.stopped && !result.failure.ok());
  EXPECT_THAT(result.warnings, testing::Contains(testing::HasSubstr("training stops")));
  EXPECT_EQ(WeightOf(result.model), Floats{1.5});
}

}  // namespace
}  // namespace flatgrad
