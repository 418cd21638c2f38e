// The samples show that the header is C99. This tries its corners.
#include "flatgrad/c_api.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

namespace {

using testing::HasSubstr;

// Frees the error, and is empty for none.
std::string MessageOf(flatgrad_error* error) {
  std::string message = flatgrad_error_message(error);
  flatgrad_error_free(error);
  return message;
}

float FirstOf(const flatgrad_results* results, const char* name) {
  return *static_cast<const float*>(flatgrad_results_find(results, name)->data);
}

class CApi : public testing::Test {
 protected:
  CApi() { EXPECT_EQ(MessageOf(flatgrad_load("samples/line.json", nullptr, &model_)), ""); }
  ~CApi() override {
    flatgrad_results_free(results_);
    flatgrad_model_free(model_);
  }

  std::string Run(const DLTensor* x, size_t bytes = 0, const flatgrad_option* options = nullptr) {
    flatgrad_results_free(results_);
    const flatgrad_array inputs[] = {{"x", x, bytes}, {}};
    return MessageOf(flatgrad_run(model_, inputs, options, &results_));
  }

  flatgrad_model* model_ = nullptr;
  flatgrad_results* results_ = nullptr;
  float values_[4] = {1, 2, 3, 4};
  int64_t shape_[2] = {2, 2};
  const DLTensor x_ = {values_, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape_, nullptr, 0};
};

// Each word is followed by the next one, and the last by the first.
TEST(CApiText, GeneratesAndChats) {
  const std::string folder = testing::TempDir() + "c-language/";
  std::filesystem::create_directory(folder);
  std::ofstream(folder + "config.json") << R"({"architectures": ["ToyForCausalLM"]})";
  std::ofstream(folder + "tokenizer.json") << R"({"pre_tokenizer": {"type": "WhitespaceSplit"},
             "model": {"type": "WordPiece", "unk_token": "a", "vocab": {"a": 0, "b": 1, "c": 2}}})";
  std::ofstream(folder + "model.json") << R"({
    "inputs": [{"name": "input_ids", "dtype": "int64", "shape": [-1, -1]}],
    "constants": [{"name": "t", "dtype": "float32", "shape": [3, 3], "values": [0, 1, 0, 0, 0, 1, 1, 0, 0]}],
    "nodes": [{"op": "gather", "inputs": ["t", "input_ids"], "outputs": ["logits"]}],
    "outputs": ["logits"]})";
  flatgrad_model* model = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_load((folder + "model.json").c_str(), nullptr, &model)), "");
  std::string heard;
  const auto listen = [](const char* text, size_t size, void* to) {
    return static_cast<std::string*>(to)->append(text, size).size() < 6 ? 1 : 0;
  };
  flatgrad_generation* found = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_generate(model, "a b", nullptr, listen, &heard, &found)), "");
  EXPECT_EQ(heard, " c a b");
  EXPECT_EQ(found->text, heard);
  EXPECT_EQ(std::vector(found->tokens, found->tokens + found->token_count),
            (std::vector<int64_t>{2, 0, 1}));
  EXPECT_STREQ(found->end, "stopped");
  flatgrad_generation_free(found);

  const flatgrad_message messages[] = {{"user", nullptr}, {}};
  EXPECT_THAT(MessageOf(flatgrad_chat(model, messages, nullptr, nullptr, nullptr, &found)),
              HasSubstr("a message's content"));
  flatgrad_model_free(model);
}

// The loss gains the squared slope of y, which is |w|^2 for each of two samples.
TEST_F(CApi, AddsToAModelAndGivesWholeDerivatives) {
  flatgrad_builder* builder = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_builder_from(model_, &builder)), "");
  const char* const inputs[] = {"slope", nullptr};
  const char* const outputs[] = {"penalty", nullptr};
  flatgrad_builder_gradient(builder, "slope", "y", "x");
  flatgrad_builder_node(builder, "reduce_sqnorm", inputs, outputs, nullptr);
  flatgrad_builder_loss(builder, "penalty");
  flatgrad_model_free(model_);
  ASSERT_EQ(MessageOf(flatgrad_builder_build(builder, nullptr, &model_)), "");
  flatgrad_builder_free(builder);

  DLTensor target = x_;
  target.ndim = 1;
  const flatgrad_array batch[] = {{"x", &x_}, {"target", &target}, {}};
  ASSERT_EQ(MessageOf(flatgrad_hessian(model_, batch, nullptr, &results_)), "");
  EXPECT_EQ(FirstOf(results_, "w"), 1 * 1 + 3 * 3 + 2 * 2);
  flatgrad_results_free(results_);
  ASSERT_EQ(MessageOf(flatgrad_jacobian(model_, batch, nullptr, &results_)), "");
  const auto* slopes = static_cast<const float*>(flatgrad_results_find(results_, "w")->data);
  EXPECT_THAT(std::vector(slopes, slopes + 4), testing::ElementsAreArray(values_));
}

TEST_F(CApi, RefusesBadTensorsAndStaysUsable) {
  const auto changed = [&](const std::function<void(DLTensor&)>& change) {
    DLTensor x = x_;
    change(x);
    return Run(&x, sizeof values_);
  };
  int64_t transposed[] = {1, 2};
  EXPECT_THAT(Run(nullptr), HasSubstr("its tensor is a null pointer"));
  EXPECT_THAT(Run(&x_, 12), HasSubstr("needs 16 bytes, but its buffer holds 12"));
  EXPECT_THAT(changed([](DLTensor& x) { x.byte_offset = 4; }), HasSubstr("holds 12"));
  EXPECT_THAT(changed([](DLTensor& x) { x.data = nullptr; }), HasSubstr("null pointer"));
  EXPECT_THAT(changed([](DLTensor& x) { x.shape = nullptr; }), HasSubstr("null pointer"));
  EXPECT_THAT(changed([](DLTensor& x) { x.ndim = -1; }), HasSubstr("ndim"));
  EXPECT_THAT(changed([](DLTensor& x) { x.dtype.code = kDLInt; }), HasSubstr("is int32[2,2]"));
  EXPECT_THAT(changed([](DLTensor& x) { x.dtype.lanes = 4; }), HasSubstr("4 lanes"));
  EXPECT_THAT(changed([](DLTensor& x) { x.device.device_type = kDLOpenCL; }), HasSubstr("kDLCPU"));
  EXPECT_THAT(changed([&](DLTensor& x) { x.strides = transposed; }), HasSubstr("row-major"));
  EXPECT_EQ(results_, nullptr);
  ASSERT_EQ(Run(&x_), "");
  EXPECT_EQ(FirstOf(results_, "y"), -1.5);
  EXPECT_EQ(flatgrad_results_find(results_, "z"), nullptr);
}

TEST_F(CApi, RefusesEveryNullPointer) {
  flatgrad_model* other = model_;
  flatgrad_train_result* trained = nullptr;
  flatgrad_trainer* trainer = nullptr;
  flatgrad_report* report = nullptr;
  flatgrad_predictions* predictions = nullptr;
  DLManagedTensor* tensor = nullptr;
  const flatgrad_option no_string[] = {FLATGRAD_STRING("output", nullptr), {}};
  for (flatgrad_error* error : {
           flatgrad_load(nullptr, nullptr, &other),
           flatgrad_load("samples/line.json", nullptr, nullptr),
           flatgrad_load_from_memory(nullptr, 8, nullptr, &other),
           flatgrad_load_arrays(nullptr, &results_),
           flatgrad_save_arrays(nullptr, nullptr),
           flatgrad_save(model_, nullptr, nullptr),
           flatgrad_parameters(nullptr, &results_),
           flatgrad_run(nullptr, nullptr, nullptr, &results_),
           flatgrad_run(model_, nullptr, no_string, &results_),
           flatgrad_grad(model_, nullptr, nullptr, nullptr),
           flatgrad_results_export(nullptr, "y", &tensor),
           flatgrad_with_loss(model_, nullptr, nullptr, &other),
           flatgrad_with_function(model_, "f", nullptr, &other),
           flatgrad_with_op(model_, nullptr, &other),
           flatgrad_with_plugin(model_, nullptr, &other),
           flatgrad_train(nullptr, nullptr, nullptr, nullptr, nullptr, &trained),
           flatgrad_trainer_new(nullptr, nullptr, &trainer),
           flatgrad_trainer_step(nullptr, nullptr, nullptr, nullptr),
           flatgrad_check(nullptr, nullptr, nullptr, &report),
           flatgrad_predict(nullptr, nullptr, nullptr, &predictions),
           flatgrad_builder_build(nullptr, nullptr, &other),
       }) {
    EXPECT_EQ(flatgrad_error_code(error), 3);
    EXPECT_THAT(MessageOf(error), HasSubstr("null pointer"));
  }
  EXPECT_EQ(other, nullptr);
  EXPECT_EQ(Run(&x_), "");
}

TEST_F(CApi, DescribesAModelAndCanBeCancelled) {
  EXPECT_STREQ(flatgrad_version(), FLATGRAD_VERSION);
  EXPECT_EQ(flatgrad_inputs(model_)[0].tensor->shape[0], -1);
  EXPECT_EQ(flatgrad_inputs(model_)[2].name, nullptr);
  EXPECT_STREQ(flatgrad_outputs(model_)[0], "y");
  flatgrad_cancellation* stop = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_cancellation_new(&stop)), "");
  const flatgrad_option options[] = {FLATGRAD_CANCEL(stop), {}};
  EXPECT_EQ(Run(&x_, 0, options), "");
  flatgrad_cancel(stop);
  EXPECT_THAT(Run(&x_, 0, options), HasSubstr("cancelled"));
  flatgrad_cancellation_free(stop);
}

TEST_F(CApi, ExportsAResultThatOutlivesItsHandle) {
  ASSERT_EQ(Run(&x_), "");
  DLManagedTensor* y = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_results_export(results_, "y", &y)), "");
  values_[3] = 0;
  ASSERT_EQ(Run(&x_), "");
  EXPECT_EQ(static_cast<float*>(y->dl_tensor.data)[1], -2.5);
  y->deleter(y);
}

TEST_F(CApi, BuildsAModelWithAnOpWhoseFaultItFinds) {
  flatgrad_builder* builder = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_builder_new(&builder)), "");
  const char* const inputs[] = {"x", nullptr};
  const char* const outputs[] = {"y", nullptr};
  const flatgrad_option given[] = {FLATGRAD_INT("times", 3), {}};
  flatgrad_builder_parameter(builder, "x", &x_);
  flatgrad_builder_node(builder, "total", inputs, outputs, given);
  flatgrad_builder_loss(builder, "y");
  flatgrad_model* bare = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_builder_build(builder, nullptr, &bare)), "");
  flatgrad_builder_free(builder);

  const flatgrad_option declared[] = {FLATGRAD_FLOAT("times", 1), FLATGRAD_BOOL("idle", 0), {}};
  flatgrad_op op = {sizeof op, "total", 1, 1, 0, declared};
  op.infer = [](const flatgrad_op_call* call) -> const char* {
    call->outputs[0].ndim = 0;
    return nullptr;
  };
  op.forward = [](const flatgrad_op_call* call) -> const char* {
    const auto* x = static_cast<const float*>(call->inputs[0].data);
    *static_cast<float*>(call->outputs[0].data) =
        (x[0] + x[1] + x[2] + x[3]) * call->attributes[0].number;
    return nullptr;
  };
  op.backward = [](const flatgrad_op_call*) -> const char* { return nullptr; };
  flatgrad_model* model = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_with_op(bare, &op, &model)), "");
  flatgrad_model_free(bare);

  ASSERT_EQ(MessageOf(flatgrad_run(model, nullptr, nullptr, &results_)), "");
  EXPECT_EQ(FirstOf(results_, "y"), 30);
  flatgrad_report* report = nullptr;
  ASSERT_EQ(MessageOf(flatgrad_check(model, nullptr, nullptr, &report)), "");
  ASSERT_NE(flatgrad_report_fault(report, 0), nullptr) << flatgrad_report_text(report);
  EXPECT_STREQ(flatgrad_report_fault(report, 0)->node, "y");
  EXPECT_EQ(flatgrad_report_fault(report, 1), nullptr);
  flatgrad_report_free(report);
  flatgrad_model_free(model);
}

}  // namespace
