// What the compiler makes of small graphs. Their numbers are checked against the reference too.
#include <gmock/gmock.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>

#include "backends/cpu/plans/executable.h"
#include "backends/cpu/plans/guard_zones.h"
#include "backends/cpu/plans/passes.h"
#include "base/refusal.h"
#include "runtime/execute/sessions/session.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using cpu::Buffer;
using Plan = cpu::CpuExecutable;
using ::testing::HasSubstr;

class Compiler : public ::testing::Test {
 protected:
  std::string Input(const std::string& name, Shape shape) {
    fed_[name] = RandomTensor({kFloat32, std::move(shape)}, fed_.size(), -0.5, 0.5);
    return builder_.Input(name);
  }
  std::string Apply(absl::string_view op, GraphBuilder::Names inputs, Attrs attrs = {}) {
    return builder_.Apply(op, inputs, "", std::move(attrs));
  }

  // The plan for two threads.
  Plan Compile(GraphBuilder::Names outputs, bool gradient = false) {
    for (const absl::string_view output : outputs) builder_.Output(output);
    Graph graph = Built(std::move(builder_));
    if (gradient) graph = GradientGraph(graph, fed_);
    const tbb::global_control allow(tbb::global_control::max_allowed_parallelism, 2);
    return tbb::task_arena(2).execute([&] {
      ExpectPlanMatchesReference(graph, fed_, 1e-4);
      const auto session =
          OrRefuse(runtime::Session::Create(std::make_shared<Graph>(graph), graph.outputs));
      std::vector<Tensor> inputs;
      for (const Leaf* leaf : session->inputs())
        inputs.push_back(fed_.at(graph.NameOf(leaf->value)));
      return OnCpu(*OrRefuse(session->PlanFor(inputs)));
    });
  }

  Plan Towers() {
    std::vector<std::string> towers;
    Input("x", {32, 64});
    for (int tower = 0; tower < 16; ++tower) {
      const std::string weights = Input(absl::StrCat("w", tower), {64, 64});
      towers.push_back(
          Apply("matmul", {Apply("relu", {Apply("matmul", {"x", weights})}), weights}));
    }
    return Compile(
        {Apply("mergeadd", std::vector<absl::string_view>(towers.begin(), towers.end()))});
  }

  GraphBuilder builder_;
  NamedTensors fed_;
};

TEST_F(Compiler, FusesElementwiseWorkWithItsBackwardPassAndItsSums) {
  const std::string shifted = Apply("add", {Input("x", {300, 200}), Input("bias", {200})});
  const Plan plan =
      Compile({Apply("multiply", {Apply("tanh", {shifted}), "x"})}, /*gradient=*/true);
  EXPECT_EQ(plan.steps.size(), 1);
  EXPECT_LT(plan.arena_bytes, 300 * 200 * 4 / 4);
}

TEST_F(Compiler, RunsWhatFollowsANormAsItsEpilogue) {
  const std::string y = Apply("tanh", {Apply("layer_norm", {Input("x", {3, 101, 150})})});
  const Plan plan = Compile({y, Apply("reduce_sum", {Apply("abs", {y})})});
  EXPECT_EQ(plan.steps.size(), 1);
}

TEST_F(Compiler, RunsBiasAndActivationAsTheEpilogueOfAProduct) {
  const std::string product = Apply("matmul", {Input("x", {4, 50, 70}), Input("w", {70, 90})});
  const Plan plan = Compile({Apply("relu", {Apply("add", {product, Input("bias", {90})})})});
  ASSERT_EQ(plan.steps.size(), 1);
  EXPECT_NE(plan.steps[0].primitive, nullptr);
  EXPECT_FALSE(plan.steps[0].region.empty());
}

TEST_F(Compiler, DoesABiasAndItsActivationInOneLoopUnlessTheSumIsWantedToo) {
  const std::string alone = Apply("add", {Input("x", {30, 75}), Input("bias", {75})});
  const std::string wanted = Apply("add", {Input("y", {31, 75}), "bias"});
  const Plan plan = Compile({Apply("hardswish", {alone}), Apply("hardswish", {wanted}), wanted});
  ASSERT_EQ(plan.steps.size(), 2);
  for (const cpu::Step& step : plan.steps) {
    EXPECT_EQ(std::ranges::count_if(step.region.ops, &cpu::Region::Op::computes),
              step.region.sizes[0] == 30 ? 1 : 2);
  }
}

TEST_F(Compiler, SumsTheSquaresOfANormStraightFromMemory) {
  Input("x", {70, 45});
  const Plan plan = Compile({Apply("reduce_norm2", {"x"}, {{"axes", Ints{0}}}),
                             Apply("reduce_norm2", {"x"}, {{"axes", Ints{1}}})});
  for (const cpu::Step& step : plan.steps) {
    if (step.region.reductions.empty()) continue;
    EXPECT_EQ(std::ranges::count_if(step.region.ops, &cpu::Region::Op::computes), 0);
  }
}

TEST_F(Compiler, GivesAProductAllButASumThatCannotBeItsEpilogue) {
  const std::string product = Apply("matmul", {Input("x", {4, 50, 70}), Input("w", {70, 90})});
  const std::string active = Apply("tanh", {Apply("add", {product, Input("bias", {90})})});
  const std::string pooled =
      Apply("reduce_sum", {active}, {{"axes", Ints{1}}, {"keep_dims", true}});
  const Plan plan = Compile({Apply("multiply", {active, pooled})});
  ASSERT_EQ(plan.steps.size(), 3);
  EXPECT_EQ(plan.steps[0].region.origins.size(), 2);
  EXPECT_EQ(plan.steps[1].region.origins.size(), 1);
}

TEST_F(Compiler, AddsUpTheGradientsOfATableInTheOutputsOwnMemory) {
  Input("table", {300, 40});
  std::string sum = Input("x", {2, 40});
  for (const int64_t row : {7, 250, 9}) {
    const std::string rows = absl::StrCat("rows", row);
    builder_.Constant(rows, Tensor::FromInts({kInt64, {2}}, {row, 7}));
    sum = Apply("multiply", {sum, Apply("gather", {"table", rows})});
  }
  EXPECT_LT(Compile({sum}, /*gradient=*/true).arena_bytes, 300 * 40 * 4);
}

TEST_F(Compiler, UpdatesATemporaryTableInPlace) {
  Input("table", {300, 40});
  builder_.Constant("rows", Tensor::FromInts({kInt64, {2}}, {7, 250}));
  const std::string kept = Apply("exp", {"table"});
  const Plan plan =
      Compile({Apply("gather", {kept, "rows"}), Apply("gather", {Apply("sin", {kept}), "rows"})},
              /*gradient=*/true);
  EXPECT_EQ(std::ranges::count_if(plan.steps,
                                  [](const cpu::Step& step) {
                                    return step.region.empty() && !step.in_place.empty();
                                  }),
            1);
}

TEST_F(Compiler, ReducesAFewTermsWithNoAccumulators) {
  Input("x", {3, 2100, 2});
  const Plan plan = Compile({Apply("reduce_sum", {"x"}, {{"axes", Ints{0}}}),
                             Apply("reduce_max", {"x"}, {{"axes", Ints{2}}})});
  EXPECT_EQ(plan.arena_bytes, 0);
}

TEST_F(Compiler, LetsATransposeTravelUntilItMeetsItsInverse) {
  const std::string inner = Apply("exp", {Apply("transpose", {Input("x", {30, 40})})});
  const Plan plan = Compile({Apply("transpose", {Apply("add", {inner, Input("bias", {30})})})});
  ASSERT_EQ(plan.steps.size(), 1);
  EXPECT_FALSE(plan.steps[0].region.transposes);
}

TEST_F(Compiler, WritesThePiecesOfAConcatenationInOnePass) {
  const Plan plan = Compile({Apply("crelu", {Input("x", {200, 100})})});
  EXPECT_EQ(plan.steps.size(), 1);
  EXPECT_EQ(plan.arena_bytes, 0);
}

TEST_F(Compiler, MergesEqualNodesAndFoldsConstants) {
  builder_.Constant("c", RandomTensor({kFloat32, {500}}, 1));
  Input("x", {500});
  const Plan plan = Compile(
      {Apply("mergeadd", {Apply("exp", {"x"}), Apply("exp", {"x"}), Apply("softmax", {"c"})})});
  ASSERT_EQ(plan.steps.size(), 1);
  EXPECT_EQ(plan.steps[0].region.origins.size(), 3);
}

TEST_F(Compiler, ReusesMemoryAlongAChain) {
  std::string value = Input("x", {64, 256});
  for (int link = 0; link < 20; ++link) value = Apply("neg", {Apply("softmax", {value})});
  EXPECT_LE(Compile({value}).arena_bytes, 2 * (64 * 256 * 4 + cpu::kGuardBytes));
}

TEST_F(Compiler, RunsIndependentBranchesSideBySide) {
  const Plan plan = Towers();
  EXPECT_GE(std::ranges::max(plan.waves, {}, &cpu::Range::size).size(), 4);
}

TEST_F(Compiler, RunsASmallStepBesideALargeOneThatDoesNotNeedIt) {
  const std::string small = Apply("matmul", {Input("a", {24, 96}), Input("b", {96, 24})});
  const std::string serial = Apply("cumsum", {Input("line", {40000})}, {{"axis", 0}});
  const std::string large = Apply("matmul", {Input("x", {200, 200}), "x"});
  const Plan plan = Compile({small, serial, large});
  ASSERT_EQ(plan.waves.size(), 1);
  EXPECT_EQ(plan.steps[plan.tasks[0].steps.begin].result_shape, Shape({200, 200}));
  for (const cpu::Task& task : plan.tasks) EXPECT_EQ(task.waits, 0);
}

TEST_F(Compiler, HasAVerifierThatFindsEachKindOfUnsoundPlan) {
  const Plan sound = Towers();
  EXPECT_TRUE(Verify(sound).ok());
  const auto fault = [&](absl::FunctionRef<void(Plan&)> damage) {
    Plan plan = sound;
    damage(plan);
    return std::string(Verify(plan).message());
  };
  EXPECT_THAT(fault([](Plan& plan) { std::ranges::reverse(plan.steps); }),
              HasSubstr("not yet written"));
  EXPECT_THAT(fault([](Plan& plan) { plan.arena_bytes /= 2; }), HasSubstr("outside the arena"));
  EXPECT_THAT(fault([](Plan& plan) {
                for (cpu::Task& task : plan.tasks) task = {task.steps, task.seat};
              }),
              HasSubstr("another task"));
  EXPECT_THAT(fault([](Plan& plan) {
                for (Buffer& buffer : plan.buffers) buffer.place = 0;
              }),
              HasSubstr("overwrit"));
  EXPECT_THAT(fault([](Plan& plan) { ++plan.tasks.back().waits; }), HasSubstr("for ever"));
  EXPECT_THAT(fault([](Plan& plan) { plan.steps.back().writes.clear(); }),
              HasSubstr("never written"));
}

}  // namespace
}  // namespace flatgrad::testing
