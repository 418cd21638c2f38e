#include "runtime/compile/memory_limit.h"

#include <gmock/gmock.h>

#include "base/refusal.h"
#include "base/threads.h"
#include "runtime/execute/sessions/session.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using runtime::Plan;

// The gradients of residual blocks with a norm, attention and views, on far more data than weights.
class MemoryLimit : public ::testing::Test {
 protected:
  MemoryLimit() {
    GraphBuilder builder;
    NamedTensors fed;
    const auto input = [&](const std::string& name, Shape shape) {
      fed[name] = RandomTensor({kFloat32, std::move(shape)}, fed.size(), -0.3, 0.3);
      return builder.Input(name);
    };
    std::string x = input("x", {4, 40, 16});
    for (int block = 0; block < 12; ++block) {
      const std::string wide = builder.Apply(
          "matmul", {builder.Apply("layer_norm", {x}), input(absl::StrCat("up", block), {16, 48})});
      const std::string q = absl::StrCat("q", block);
      builder.AddNode("split", {builder.Apply("gelu", {wide})}, {q, q + "k", q + "v"},
                      {{"axis", 2}});
      const std::string mixed = builder.Apply("attention", {q, q + "k", q + "v"});
      x = builder.Apply(
          "add",
          {x, builder.Apply("matmul", {mixed, input(absl::StrCat("down", block), {16, 16})})});
    }
    builder.Output(x);
    graph_ = std::make_shared<Graph>(GradientGraph(Built(std::move(builder)), fed));
    const auto session = Create(0);
    for (const Leaf* leaf : session->inputs())
      inputs_.push_back(fed.at(graph_->NameOf(leaf->value)));
    free_ = OrRefuse(session->PlanFor(inputs_));
    OrRefuse(session->Run(inputs_, expected_));
  }

  std::unique_ptr<runtime::Session> Create(int64_t limit) const {
    return OrRefuse(runtime::Session::Create(graph_, graph_->outputs, {}, limit));
  }

  std::shared_ptr<const Plan> ExpectSameResultsWithin(int64_t limit) const {
    const auto session = Create(limit);
    std::vector<Tensor> got;
    OrRefuse(session->Run(inputs_, got));
    for (size_t index = 0; index < got.size(); ++index) {
      EXPECT_TRUE(got[index].Identical(expected_[index])) << "gradient " << index;
    }
    auto plan = OrRefuse(session->PlanFor(inputs_));
    EXPECT_LE(plan->executable->bytes(), limit);
    return plan;
  }

  int64_t LimitFor(double share_of_arena) const {
    return free_->executable->bytes() -
           static_cast<int64_t>((1 - share_of_arena) *
                                static_cast<double>(free_->executable->arena_bytes));
  }

  std::shared_ptr<const Graph> graph_;
  std::vector<Tensor> inputs_;
  std::vector<Tensor> expected_;
  std::shared_ptr<const Plan> free_;
};

TEST_F(MemoryLimit, RecomputesNothingWhileAllFits) {
  EXPECT_EQ(OnCpu(*ExpectSameResultsWithin(LimitFor(1))).steps.size(), OnCpu(*free_).steps.size());
}

TEST_F(MemoryLimit, RecomputesMoreUnderATighterLimit) {
  const size_t loose = OnCpu(*ExpectSameResultsWithin(LimitFor(0.85))).steps.size();
  const size_t tight = OnCpu(*ExpectSameResultsWithin(LimitFor(0.35))).steps.size();
  EXPECT_GT(loose, OnCpu(*free_).steps.size());
  EXPECT_GT(tight, loose);
}

TEST_F(MemoryLimit, ARefusalNamesALimitThatWorks) {
  const absl::Status status = Create(1000)->PlanFor(inputs_).status();
  ASSERT_TRUE(absl::IsResourceExhausted(status)) << status;
  const std::string message(status.message());
  ASSERT_THAT(message, ::testing::ContainsRegex("A limit of [0-9]+K would do"));
  const int64_t limit = std::stoll(message.substr(message.find("A limit of") + 10)) << 10;
  ExpectSameResultsWithin(limit);
  EXPECT_FALSE(Create(limit - 1024)->PlanFor(inputs_).ok());
}

// Each square's operand is kept for its partner, so the square itself need not be.
TEST(SparingMemory, KeepsLessForTheSameGradients) {
  GraphBuilder builder;
  NamedTensors fed = {{"x", RandomTensor({kFloat32, {512, 16}}, 1, -1, 1)},
                      {"w", RandomTensor({kFloat32, {16, 16}}, 2, -0.4, 0.4)}};
  std::string x = builder.Input("x");
  builder.Input("w");
  for (int layer = 0; layer < 4; ++layer) {
    x = builder.Apply("matmul", {builder.Apply("square", {x}), "w"});
  }
  builder.Output(x);
  const auto graph = std::make_shared<Graph>(GradientGraph(Built(std::move(builder)), fed));
  int64_t bytes[2];
  std::vector<Tensor> gradients[2];
  for (const int spares : {0, 1}) {
    const auto session = OrRefuse(runtime::Session::Create(graph, graph->outputs, {}, 0,
                                                           runtime::HostBackend(), spares == 1));
    std::vector<Tensor> inputs;
    for (const Leaf* leaf : session->inputs()) inputs.push_back(fed.at(graph->NameOf(leaf->value)));
    // With more threads, steps as small as these may run early, beside the forward pass.
    runtime::WithThreads(
        1, [&] { bytes[spares] = OrRefuse(session->PlanFor(inputs))->executable->bytes(); });
    OrRefuse(session->Run(inputs, gradients[spares]));
  }
  EXPECT_LT(bytes[1], bytes[0]);
  EXPECT_TRUE(std::ranges::equal(gradients[1], gradients[0], &Tensor::Identical));
}

}  // namespace
}  // namespace flatgrad::testing
