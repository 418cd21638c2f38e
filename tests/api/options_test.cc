// The options that the calls share with the command's flags.
#include <oneapi/tbb/task_arena.h>

#include <cmath>
#include <filesystem>

#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;
using testing::Key;

std::string Saved(const std::string& name, const Arrays& arrays) {
  std::string path = testing::TempDir() + "api-options-" + name;
  EXPECT_TRUE(SaveArrays(arrays, path).ok());
  return path;
}

// logits = x w + b, which are all zeros.
Model Classifier() {
  Builder net;
  net.Input("x", ElementType::kFloat32, {-1, 1});
  net.NewParameter("w", ElementType::kFloat32, {1, 2}, "zeros");
  net.NewParameter("b", ElementType::kFloat32, {2}, "zeros");
  net.Output(net.Apply("add", {net.Apply("matmul", {"x", "w"}), "b"}, {}, "logits"));
  return Must(net.Build());
}

TEST(Options, OfLoadingBringWeightsAndPlugins) {
  const std::vector files = {Saved("first.npz", {{"w", Vector({5, 5})}}),
                             Saved("later.npz", {{"w", Vector({1, 1})}})};
  const Model model = Must(Model::Load("samples/line.json", {{"weights", files}}));
  EXPECT_THAT(FloatsOf(Must(model.Run(LineInputs())).at("y")), ElementsAre(3, 7));
  EXPECT_ERROR(model.Save(files[0]), "also an input");

  const std::string swish = "samples/plugin/swish.json";
  EXPECT_ERROR(Check(Must(Model::Load(swish)), {}), "UNIMPLEMENTED");
  EXPECT_TRUE(Check(Must(Model::Load(swish, {{"plugin", FLATGRAD_PLUGIN}})), {}).ok());
}

TEST(Options, AttachALossForOneGradient) {
  const Model model = Classifier();
  const Options options = {
      {"attach", "cross-entropy"}, {"labels", "t"}, {"train", "b"}, {"return_loss", true}};
  Arrays inputs = {{"x", {Floats{2}, {1, 1}}}, {"t", {std::vector<int64_t>{1}, {1}}}};
  const Arrays results = Must(model.Grad(inputs, options));
  EXPECT_THAT(results, ElementsAre(Key("b"), Key("loss")));
  EXPECT_THAT(FloatsOf(results.at("b")), ElementsAre(0.5, -0.5));
  EXPECT_THAT(FloatsOf(results.at("loss")), ElementsAre(FloatEq(std::log(2.0F))));
  inputs["t"] = {Floats{0.25, 0.75}, {1, 2}};  // Probabilities need another loss.
  EXPECT_THAT(FloatsOf(Must(model.Grad(inputs, options)).at("b")), ElementsAre(0.25, -0.25));
}

TEST(Options, NameFilesInPlaceOfArrays) {
  const Model model = Line();
  const std::string inputs = Saved("inputs.npz", LineInputs());
  EXPECT_THAT(FloatsOf(Must(model.Run({}, {{"input", inputs}})).at("y")), ElementsAre(-1.5, -2.5));
  for (const float scale : {1.0F, 2.0F}) {
    const std::string upstream = Saved("upstream.npy", {{"", Vector({scale, 10 * scale})}});
    EXPECT_THAT(FloatsOf(Must(model.Grad(LineInputs(), {{"upstream", upstream}})).at("w")),
                ElementsAre(31 * scale, 42 * scale));
  }
  const std::string wrong = Saved("wrong.npz", {{"y", Vector({9, 9})}});
  EXPECT_EQ(Must(Check(model, {}, {{"input", inputs}, {"against", wrong}})).faults.size(), 1);
  EXPECT_ERROR(model.Run(LineInputs(), {{"input", inputs}}), "as arrays or as files");
}

TEST(Options, HaveTheDebuggerExtractItsFaults) {
  const std::string folder = testing::TempDir() + "api-options-faults";
  std::filesystem::remove_all(folder);
  const Model model = Must(Model::Load("samples/debugging/wrong_factor.json"));
  EXPECT_THAT(Must(Check(model, {}, {{"extract", folder}})).text, HasSubstr("fault-1.fg"));
  EXPECT_EQ(Must(Check(Must(Model::Load(folder + "/fault-1.fg")), {})).faults.at(0).node,
            "second/out");
}

TEST(Options, SetTheCountOfThreads) {
  Builder net;
  net.Output(net.Apply("spy", {net.Input("x")}));
  int threads = 0;
  const auto spy = [&](const OpCall&) {
    threads = tbb::this_task_arena::max_concurrency();
    return absl::OkStatus();
  };
  const Model model = Must(Must(net.Build()).WithOp({.name = "spy", .forward = spy}));
  for (const int wanted : {1, 1000}) {
    Must(model.Run({{"x", Vector({1})}}, {{"threads", wanted}}));
    EXPECT_EQ(threads, std::min(wanted, tbb::this_task_arena::max_concurrency()));
  }
}

TEST(Options, KeepToTheirRowsAndRules) {
  const Model model = Line();
  const auto train = [&](const Options& options) { return Train(model, LineInputs(), options); };
  EXPECT_ERROR(train({{"epochs", 0}}), R"(option "epochs" is 0, but must be at least 1.)");
  EXPECT_ERROR(train({{"batch", 0}}), R"(option "batch" is 0)");
  EXPECT_ERROR(train({{"clip_norm", -1}}), R"(option "clip_norm" is -1)");
  EXPECT_ERROR(train({{"beta1", 2}}), "from 0 to 1");
  EXPECT_ERROR(train({{"best_by", "luck"}}), "one of loss, accuracy");
  EXPECT_ERROR(train({{"separator", "ab"}}), R"(option "separator" is "ab")");
  EXPECT_ERROR(train({{"decay_steps", 5}}), R"(needs the option "schedule")");
  EXPECT_ERROR(train({{"json", true}}), "unknown option");
  EXPECT_TRUE(train({{"patience", 0}, {"checkpoint_steps", 5}, {"attach", ""}}).ok());
  Must(model.Grad(LineInputs(), {{"wrt", "w"}}));
  EXPECT_ERROR(model.Grad(LineInputs(), {{"wrt", "w"}, {"freeze", "w"}}), "give either");
}

}  // namespace
}  // namespace flatgrad
