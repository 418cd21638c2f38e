// The library in a process that has its own ideas.
#include <oneapi/tbb/task_group.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <thread>

#include "flatgrad/c_api.h"
#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Model Applying(const std::string& op, const Options& attributes = {}) {
  Builder net;
  net.Output(net.Apply(op, {net.Input("x")}, attributes, "y"));
  return Must(net.Build());
}

// Enough elements for every thread.
Floats Mapped(const Model& model, float x) {
  return FloatsOf(Must(model.Run({{"x", Vector(Floats(1 << 20, x))}})).at("y"));
}

TEST(Guest, ComputesInIeeeModeAndLeavesTheHostsAsItWas) {
  const Model model = Applying("square");
  const Floats nearest(1 << 20, 0.1F * 0.1F);
  for (const int mode : {FE_UPWARD, FE_DOWNWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    EXPECT_TRUE(Mapped(model, 0.1F) == nearest);
    EXPECT_EQ(std::fegetround(), mode);
  }
}

TEST(Guest, FindsAFaultInsideACancelledTask) {
  const auto copy = [](const OpCall& call) {
    std::ranges::copy(call.inputs[0].values<float>(),
                      call.outputs[0].mutable_values<float>().begin());
    return absl::OkStatus();
  };
  const Model model =
      Must(Applying("same").WithOp({.name = "same", .forward = copy, .backward = copy}));
  tbb::task_group group;
  size_t faults = 0;
  group.run_and_wait([&] {
    group.cancel();
    faults = Must(Check(model, {{"x", Vector({2, 3})}})).faults.size();
  });
  EXPECT_EQ(faults, 1);
}

TEST(Guest, RunsInChildrenThatAreForkedWhileItsThreadsAreBusy) {
  const Model model = Applying("neg");
  for (int child = 0; child < 20; ++child) {
    Mapped(model, 1);
    if (fork() == 0) {
      alarm(20);
      _exit(Mapped(model, 2) == Floats(1 << 20, -2) ? 0 : 1);
    }
    int status = -1;
    wait(&status);
    ASSERT_EQ(status, 0);
  }
}

TEST(Guest, RunsInChildrenThatAreForkedWhileOtherThreadsCallTheModel) {
  const Model model = Applying("neg");
  const auto negates = [&] {
    return FloatsOf(Must(model.Run({{"x", Vector({1})}})).at("y")) == Floats{-1};
  };
  const auto serve = [&](const std::stop_token& stop) {
    while (!stop.stop_requested() && negates()) model.TakeWarnings();
  };
  ASSERT_TRUE(negates());
  const std::jthread servers[] = {std::jthread(serve), std::jthread(serve)};
  for (int child = 0; child < 100; ++child) {
    if (fork() == 0) {
      alarm(20);
      _exit(negates() && model.TakeWarnings().empty() ? 0 : 1);
    }
    int status = -1;
    wait(&status);
    ASSERT_EQ(status, 0);
  }
}

TEST(Guest, TakesAnyByteButZeroForTrue) {
  const uint8_t bytes[] = {255, 0, 2};
  const Array mask(ElementType::kBool, {3}, bytes, sizeof bytes);
  const Arrays results = Must(Applying("cast", {{"dtype", "float32"}}).Run({{"x", mask}}));
  EXPECT_THAT(FloatsOf(results.at("y")), ElementsAre(1, 0, 1));
}

TEST(Messages, NameOptionsAndLeaveUsersTextAlone) {
  EXPECT_ERROR(Applying("neg").Grad({{"x", Vector({1})}}), "with option \"wrt\".");
  EXPECT_ERROR(Line().Run(LineInputs(), {{"output", "a --loss b"}}), "\"a --loss b\"");
  EXPECT_ERROR(Model::Load("no --loss here/m.fg"), "no --loss here/m.fg: ");
}

TEST(Warnings, WaitInTheModelUntilTheyAreTaken) {
  Builder net;
  const std::string best = net.Apply("argmax", {net.Parameter("cut", Vector({1}))}, {{"axis", 0}});
  net.Output(net.Apply("multiply", {net.Apply("cast", {best}, {{"dtype", "float32"}}),
                                    net.Parameter("w", Vector({1}))}));
  const Model model = Must(net.Build());
  for (int call = 0; call < 2; ++call) {
    Must(model.Grad({}));
    EXPECT_THAT(model.TakeWarnings(), ElementsAre(HasSubstr("\"cut\"")));
    EXPECT_THAT(model.TakeWarnings(), ElementsAre());
  }
  EXPECT_THAT(Must(model.WithGradients()).TakeWarnings(), ElementsAre(HasSubstr("\"cut\"")));
}

TEST(Guest, GivesCParametersThatItMayWriteTo) {
  flatgrad_model* model = nullptr;
  ASSERT_EQ(flatgrad_load("samples/line.json", nullptr, &model), nullptr);
  for (int round = 0; round < 2; ++round) {
    flatgrad_results* results = nullptr;
    ASSERT_EQ(flatgrad_parameters(model, &results), nullptr);
    EXPECT_EQ(std::exchange(*static_cast<float*>(flatgrad_results_find(results, "w")->data), 9),
              0.5);
    flatgrad_results_free(results);
  }
  flatgrad_warnings* warnings = nullptr;
  ASSERT_EQ(flatgrad_take_warnings(model, &warnings), nullptr);
  EXPECT_EQ(*flatgrad_warnings_list(warnings), nullptr);
  flatgrad_warnings_free(warnings);
  flatgrad_model_free(model);
}

}  // namespace
}  // namespace flatgrad
