// One's own loop, and data that comes in batches, from C++ and C. own_loop_test.py has the numbers.
#include <cmath>

#include "flatgrad/c_api.h"
#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

Floats WeightsOf(const Model& model) { return FloatsOf(model.parameters().at("w")); }

// Only w[0] has a gradient, 2 w[0], so a step at this rate halves it.
Arrays FirstAxis(float x = 1) { return {{"x", {Floats{x, 0}, {1, 2}}}, {"target", Vector({0})}}; }
Options Halving() { return {{"optimizer", "sgd"}, {"lr", 0.25}}; }

TEST(Trainer, CarriesOnFromMemoryInTheMiddleOfAStep) {
  Options options = Halving();
  options.emplace("accumulate", 2);
  Trainer first = Must(Trainer::Create(Line(), options));
  ASSERT_TRUE(first.ApplyGradients({{"w", Vector({4, 0})}}).ok());
  Trainer second = Must(Trainer::CreateFromMemory(Line(), Must(first.SaveToMemory())));
  EXPECT_ERROR(second.Step(FirstAxis()), "a batch cannot join them");
  ASSERT_TRUE(second.ApplyGradients({{"w", Vector({0, 8})}}).ok());
  EXPECT_THAT(WeightsOf(Must(second.model())), ElementsAre(0, -2));
  EXPECT_EQ(second.steps(), 1);
  EXPECT_EQ(first.steps(), 0);
}

TEST(Trainer, LeavesAStepThatIsNotFiniteForTheDebugger) {
  Trainer trainer = Must(Trainer::Create(Line(), Halving()));
  Must(trainer.Step(FirstAxis()));
  std::optional<FailedStep> failed;
  EXPECT_ERROR(trainer.Step(FirstAxis(1e30), {}, &failed), "infinite at step 2");
  const FailedStep step = failed.value_or(FailedStep{Line(), {}});
  EXPECT_THAT(WeightsOf(step.model), ElementsAre(0.25, -1));
  EXPECT_EQ(Must(Check(step.model, step.batch)).faults.at(0).node, "errors");
}

TEST(Train, AsksForEachBatchOnceAndLendsItsModelOnlyToTheCallback) {
  std::vector<std::pair<int64_t, int64_t>> asked;
  Options options = Halving();
  options.emplace("epochs", 2);
  options.emplace("data", Batches{[&](int64_t epoch, int64_t index) {
                    asked.emplace_back(epoch, index);
                    return index < 2 ? FirstAxis() : Arrays();
                  }});
  Floats weights;
  Progress last;
  Must(Train(Line(), {}, options, [&](const Progress& now) {
    if (!now.epoch_done) weights.push_back(WeightsOf(Must(now.model()))[0]);
    last = now;
    return true;
  }));
  EXPECT_THAT(asked,
              ElementsAre(Pair(1, 0), Pair(1, 1), Pair(1, 2), Pair(2, 0), Pair(2, 1), Pair(2, 2)));
  EXPECT_THAT(weights, ElementsAre(0x1p-2, 0x1p-3, 0x1p-4, 0x1p-5));
  EXPECT_EQ(last.step_loss, 0x1p-8);
  EXPECT_ERROR(last.model(), "only while its callback runs");
}

class OwnLoopInC : public testing::Test {
 protected:
  OwnLoopInC() { EXPECT_EQ(flatgrad_load("samples/line.json", nullptr, &model_), nullptr); }
  ~OwnLoopInC() override { flatgrad_model_free(model_); }

  static float FirstWeightOf(const flatgrad_model* model) {
    flatgrad_results* weights = nullptr;
    EXPECT_EQ(flatgrad_parameters(model, &weights), nullptr);
    const float first = *static_cast<float*>(flatgrad_results_find(weights, "w")->data);
    flatgrad_results_free(weights);
    return first;
  }

  flatgrad_model* model_ = nullptr;
  float x_[2] = {1, 0};
  int64_t shape_[2] = {1, 2};
  const DLTensor x_tensor_ = {x_, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape_, nullptr, 0};
  const DLTensor target_ = {x_ + 1, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape_, nullptr, 0};
  const flatgrad_array batch_[3] = {{"x", &x_tensor_, 0}, {"target", &target_, 0}, {}};
};

TEST_F(OwnLoopInC, TrainsOnBatchesUntilTheirSourceFails) {
  const flatgrad_batches batches = {
      [](int64_t /*epoch*/, int64_t index, const flatgrad_array** batch, void* given) {
        *batch = static_cast<const flatgrad_array*>(given);
        return index < 2 ? nullptr : "the sensor is gone";
      },
      const_cast<flatgrad_array*>(batch_), 0};
  const flatgrad_option options[] = {FLATGRAD_BATCHES("data", &batches),
                                     FLATGRAD_STRING("optimizer", "sgd"),
                                     FLATGRAD_STRING("lr", "w=0.25"),
                                     {}};
  const auto note = [](const flatgrad_progress* now, void* seen) {
    flatgrad_model* model = nullptr;
    EXPECT_EQ(flatgrad_progress_model(now, &model), nullptr);
    static_cast<Floats*>(seen)->push_back(FirstWeightOf(model));
    flatgrad_model_free(model);
    return 1;
  };
  Floats seen;
  flatgrad_train_result* result = nullptr;
  flatgrad_error* error = flatgrad_train(model_, nullptr, options, note, &seen, &result);
  EXPECT_THAT(flatgrad_error_message(error), HasSubstr("the sensor is gone"));
  EXPECT_THAT(seen, ElementsAre(0.25, 0.125));
  EXPECT_EQ(FirstWeightOf(flatgrad_error_unfinished(error)), 0.125);
  flatgrad_error_free(error);
}

TEST_F(OwnLoopInC, TakesGradientsGoesThroughMemoryAndKeepsAFailedStep) {
  const flatgrad_option options[] = {
      FLATGRAD_STRING("optimizer", "sgd"), FLATGRAD_FLOAT("lr", 0.25), {}};
  flatgrad_trainer* trainer = nullptr;
  flatgrad_results* gradients = nullptr;
  flatgrad_bytes* bytes = nullptr;
  ASSERT_EQ(flatgrad_trainer_new(model_, options, &trainer), nullptr);
  ASSERT_EQ(flatgrad_grad(model_, batch_, nullptr, &gradients), nullptr);
  ASSERT_EQ(flatgrad_trainer_apply_gradients(trainer, flatgrad_results_list(gradients), nullptr),
            nullptr);
  ASSERT_EQ(flatgrad_trainer_end_epoch(trainer, nullptr), nullptr);
  ASSERT_EQ(flatgrad_trainer_save_to_memory(trainer, &bytes), nullptr);
  flatgrad_results_free(gradients);
  flatgrad_trainer_free(trainer);
  ASSERT_EQ(flatgrad_trainer_new_from_memory(model_, bytes->data, bytes->size, nullptr, &trainer),
            nullptr);
  flatgrad_bytes_free(bytes);
  EXPECT_EQ(flatgrad_trainer_epochs(trainer), 1);
  EXPECT_EQ(flatgrad_trainer_lr(trainer), 0.25);

  x_[0] = 1e30F;
  flatgrad_error* error = flatgrad_trainer_step(trainer, batch_, nullptr, nullptr);
  flatgrad_trainer_free(trainer);
  const flatgrad_failed_step* failed = flatgrad_error_failed_step(error);
  ASSERT_NE(failed, nullptr);
  EXPECT_EQ(FirstWeightOf(failed->model), 0.25);
  flatgrad_report* report = nullptr;
  ASSERT_EQ(flatgrad_check(failed->model, failed->batch, nullptr, &report), nullptr);
  EXPECT_STREQ(flatgrad_report_fault(report, 0)->node, "errors");
  flatgrad_report_free(report);
  flatgrad_error_free(error);
}

}  // namespace
}  // namespace flatgrad
