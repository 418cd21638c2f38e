// What a process that serves a model relies on.
#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

using testing::ElementsAre;

TEST(Model, UpdatesAnInputThatIsAlsoTheBufferOfAResult) {
  Builder net;
  net.Output(
      net.Apply("scatter_nd", {net.Input("cache"), net.Input("at"), net.Input("new")}, {}, "next"));
  const Model model = Must(net.Build());
  Floats cache(3);
  const Arrays into = {{"next", {cache, {3}}}};
  for (const int64_t at : {0, 2}) {
    const Arrays inputs = {{"cache", {cache, {3}}},
                           {"at", {std::vector<int64_t>{at}, {1, 1}}},
                           {"new", Vector({static_cast<float>(at + 1)})}};
    Must(model.Run(inputs, {{"into", into}}));
  }
  EXPECT_THAT(cache, ElementsAre(1, 0, 3));
}

TEST(Trainer, SnapshotsShareTheirPlansButNotTheirWeights) {
  int plannings = 0;
  const auto copy = [](const OpCall& call) {
    std::ranges::copy(call.inputs.back().values<float>(),
                      call.outputs[0].mutable_values<float>().begin());
    return absl::OkStatus();
  };
  CustomOp same = {.name = "same", .forward = copy, .backward = copy};
  same.infer = [&](const auto&... /*types and attributes*/) {
    ++plannings;
    return absl::OkStatus();
  };
  Builder net;
  const auto y =
      net.Apply("multiply",
                {net.Apply("same", {net.Input("x")}), net.Parameter("w", Vector({1, 1}))}, {}, "y");
  net.Output(y);
  net.Loss(net.Apply("reduce_sum", {y}));
  Trainer trainer = Must(
      Trainer::Create(Must(Must(net.Build()).WithOp(same)), {{"optimizer", "sgd"}, {"lr", 0.25}}));
  const Arrays batch = {{"x", {Floats{1, 2}, {1, 2}}}};
  Must(trainer.Step(batch));
  const Model first = Must(trainer.model());
  Must(first.Run(batch));
  const int planned = plannings;
  Must(trainer.Step(batch));
  EXPECT_THAT(FloatsOf(Must(Must(trainer.model()).Run(batch)).at("y")), ElementsAre(0.5, 0));
  EXPECT_THAT(FloatsOf(Must(first.Run(batch)).at("y")), ElementsAre(0.75, 1));
  EXPECT_GT(planned, 0);
  EXPECT_EQ(plannings, planned);
}

}  // namespace
}  // namespace flatgrad
