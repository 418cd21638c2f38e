#include "runtime/execute/sessions/session.h"

#include <gmock/gmock.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "backends/cpu/plans/executable.h"
#include "base/refusal.h"
#include "tests/runtime/execute/text_graphs.h"
#include "tests/support/checks.h"

namespace {

std::atomic<int64_t> allocations = 0;

}  // namespace

// Every tensor and container allocates through these, if only for its count of owners.
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  if (void* block = std::malloc(bytes + 1)) return block;
  throw std::bad_alloc();
}
// Left alone, this one would be ASan's own, and not match the deletes below.
void* operator new(size_t bytes, const std::nothrow_t&) noexcept { return std::malloc(bytes); }
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t /*bytes*/) noexcept { std::free(block); }

namespace flatgrad::testing {
namespace {

using runtime::Session;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

Tensor Integers(IntSpan values) { return Tensor::FromInts({kInt64, {std::ssize(values)}}, values); }

Graph Layer() {
  GraphBuilder builder;
  builder.Parameter("w", RandomTensor({kFloat32, {200, 300}}, 1));
  builder.Output(builder.Apply("softmax", {builder.Apply("matmul", {builder.Input("x"), "w"})}));
  return Built(std::move(builder));
}

TEST(Session, LearnsTypesByRunningOnlyWhatDecidesAShape) {
  GraphBuilder builder;
  const std::string x = builder.Input("x");
  builder.Output(builder.Apply("nonzero", {x}));
  builder.Output(builder.Apply("assert", {x, x}));  // It would fail, if it ran.
  const std::unique_ptr<Session> session = Open(Built(std::move(builder)));
  EXPECT_THAT(OrRefuse(session->TypesFor({Integers({4, 0, 7})})),
              ElementsAre(TensorType{kInt64, {1, 2}}, TensorType{kInt64, {3}}));
}

TEST(Session, AllocatesNothingOnAWarmRun) {
  NamedTensors fed = {{"x", RandomTensor({kFloat32, {100, 200}}, 2)}};
  const std::unique_ptr<Session> session = Open(GradientGraph(Layer(), fed));
  const std::vector<Tensor> inputs = {fed.at("x"), fed.begin()->second};
  std::vector<Tensor> outputs;
  const int64_t cold = allocations;
  ASSERT_TRUE(session->Run(inputs, outputs).ok());
  const int64_t warm = allocations;
  bool all_ran = true;
  for (int run = 0; run < 10; ++run) all_ran &= session->Run(inputs, outputs).ok();
  EXPECT_EQ(allocations, warm);
  EXPECT_GT(warm, cold);
  EXPECT_TRUE(all_ran);
}

TEST(Session, AllocatesNothingOnAWarmRunOfSeveralStages) {
  const std::unique_ptr<Session> session = Open(Function(
      "", "x", {"m = greater x $0", "a = compress x m", "n = greater a $1", "y = compress a n"},
      "y"));
  const std::vector<Tensor> inputs = {RandomTensor({kFloat64, {100}}, 2)};
  std::vector<Tensor> outputs;
  // The first call runs the stages as it plans them.
  for (int run = 0; run < 2; ++run) ASSERT_TRUE(session->Run(inputs, outputs).ok());
  const int64_t warm = allocations;
  const bool ran = session->Run(inputs, outputs).ok();
  EXPECT_EQ(allocations, warm);
  EXPECT_TRUE(ran);
}

TEST(Session, KeepsAPlanForEachShapeAndSharesPackedWeights) {
  const std::unique_ptr<Session> session = Open(Layer());
  const auto plan_for = [&](int64_t rows) {
    return OrRefuse(session->PlanFor({Tensor::Zeros({kFloat32, {rows, 200}})}));
  };
  const auto first = plan_for(64);
  const auto second = plan_for(65);
  EXPECT_NE(first, second);
  EXPECT_EQ(first, plan_for(64));
  ASSERT_EQ(OnCpu(*first).constants.size(), 1);
  EXPECT_NE(OnCpu(*first).constants[0].data(), session->graph().leaves[0].data.data());
  EXPECT_EQ(OnCpu(*first).constants[0].data(), OnCpu(*second).constants[0].data());
}

TEST(Session, PlansAgainWhenAValueThatDecidesAShapeChanges) {
  for (const bool computed : {false, true}) {
    GraphBuilder builder;
    builder.Input("x");
    builder.Input("shape");
    builder.Output(
        builder.Apply("reshape", {"x", computed ? builder.Apply("abs", {"shape"}) : "shape"}));
    const std::unique_ptr<Session> session = Open(Built(std::move(builder)));
    std::vector<Tensor> outputs;
    for (const Shape& shape : {Shape{2, 3}, Shape{6, 1}, Shape{6, 1}, Shape{2, 3}}) {
      ASSERT_TRUE(session->Run({Integers({1, 2, 3, 4, 5, 6}), Integers(shape)}, outputs).ok());
      ASSERT_EQ(outputs.size(), 1);
      EXPECT_EQ(outputs[0].shape(), shape);
    }
  }
}

TEST(Session, NamesTheFusedNodeThatDividesByZeroAndStaysUsable) {
  GraphBuilder builder;
  builder.Output(builder.Apply(
      "neg", {builder.Apply("floormod", {builder.Input("x"), builder.Input("y")}, "wrap")}));
  const std::unique_ptr<Session> session = Open(Built(std::move(builder)));
  std::vector<Tensor> outputs;
  EXPECT_THAT(std::string(session->Run({Integers({7, 8}), Integers({2, 0})}, outputs).message()),
              AllOf(HasSubstr("node \"wrap\" (floormod)"), HasSubstr("zero")));
  ASSERT_TRUE(session->Run({Integers({7, 8}), Integers({2, 5})}, outputs).ok());
  EXPECT_THAT(outputs[0].ToDoubles(), ElementsAre(-1, -3));
}

TEST(Session, SaysHowMuchMemoryAnImpossibleResultNeeds) {
  GraphBuilder builder;
  builder.Output(builder.Apply("broadcast_to", {builder.Input("x")}, "y",
                               {{"shape", Ints{int64_t{1} << 45}}}));
  std::vector<Tensor> outputs;
  const absl::Status status = Open(Built(std::move(builder)))->Run({Integers({1})}, outputs);
  EXPECT_EQ(status.code(), absl::StatusCode::kResourceExhausted);
  EXPECT_THAT(std::string(status.message()), HasSubstr("281474976710656"));
}

TEST(Session, ServesManyThreadsAtOnce) {
  const std::unique_ptr<Session> session = Open(Layer());
  std::atomic<int> right = 0;
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      const Tensor x = RandomTensor({kFloat32, {40 + thread % 2, 200}}, thread);
      const Tensor want = RunPlan(Layer(), {{"x", x}})[0];
      std::vector<Tensor> outputs;
      for (int run = 0; run < 50; ++run)
        right += session->Run({x}, outputs).ok() && outputs[0].Identical(want) ? 1 : 0;
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(right, 200);
}

}  // namespace
}  // namespace flatgrad::testing
