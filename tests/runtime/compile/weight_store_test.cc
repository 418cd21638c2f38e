// One copy of each weight, and a bound on what plans keep beside it.
#include "runtime/compile/weight_store.h"

#include <gmock/gmock.h>

#include <latch>
#include <thread>

#include "graph/stowage.h"
#include "tests/runtime/execute/text_graphs.h"

namespace flatgrad::testing {
namespace {

using runtime::StoreTicket;

// A graph with stowable weights, whose memory as it was read can be watched.
struct Watched {
  Watched(Graph given, const NamedTensors& weights) : graph(std::move(given)), originals(weights) {
    for (Leaf& leaf : graph.leaves) {
      const auto found = weights.find(graph.NameOf(leaf.value));
      if (found == weights.end()) continue;
      const auto copy = std::make_shared<Tensor>(found->second.Clone());
      owners.emplace_back(copy);
      leaf = {LeafKind::kParameter, leaf.value, copy->dtype(), copy->shape(),
              Tensor::Borrow(copy->type(), copy->data(), copy)};
    }
    MakeWeightsStowable(graph);
  }

  bool AllLeftMemory() const {
    return std::ranges::all_of(owners, &std::weak_ptr<Tensor>::expired);
  }
  void ExpectUnchanged() const {
    for (const auto& [name, original] : originals) {
      EXPECT_EQ(BytesOf(graph.FindLeaf(graph.Find(name))->data), BytesOf(original)) << name;
    }
  }

  Graph graph;
  NamedTensors originals;
  std::vector<std::weak_ptr<Tensor>> owners;
};

Graph Product() { return Function("", "x w", {"y = matmul x w"}, "y"); }

void ExpectHeldOnce(const Graph& graph, NamedTensors weights, const Tensor& x) {
  const Watched watched(graph, weights);
  const std::vector<Tensor> got = RunPlan(watched.graph, {{"x", x}});
  EXPECT_TRUE(watched.AllLeftMemory());
  watched.ExpectUnchanged();
  weights["x"] = x;
  EXPECT_TRUE(Close(got[0], RunReference(graph, weights)[0], ToleranceOf(got[0].dtype())));
}

TEST(Weights, LeaveMemoryOncePackedAndComeBackTheSame) {
  const Tensor x = RandomTensor({kFloat32, {20, 203}}, 1);
  const Tensor w = RandomTensor({kFloat32, {203, 301}}, 2);
  ExpectHeldOnce(Product(), {{"w", w}}, x);
  for (const DType half : {kFloat16, kBFloat16}) {
    ExpectHeldOnce(Product(), {{"w", w.Cast(half).Cast(kFloat32)}}, x);
    ExpectHeldOnce(Product(), {{"w", w.Cast(half)}}, x.Cast(half));
  }
  ExpectHeldOnce(Function("", "x w", {"t = transpose w", "y = matmul x t"}, "y"),
                 {{"w", w.Reshaped({301, 203})}}, x);
  ExpectHeldOnce(
      Function("", "x v w", {{"both = concat v w", {{"axis", 1}}}, "y = matmul x both"}, "y"),
      {{"v", RandomTensor({kFloat32, {203, 67}}, 3)}, {"w", w}}, x);
  ExpectHeldOnce(Function("", "x w", {"y = conv x w"}, "y"),
                 {{"w", RandomTensor({kFloat32, {70, 67, 2, 2}}, 3)}},
                 RandomTensor({kFloat32, {1, 67, 30, 30}}, 4));
}

TEST(Weights, ThatALoopCapturesAreHeldOnceToo) {
  ExpectHeldOnce(Function("", "x w", {{"y = while #2 x w", {{"body", "step"}, {"captured", 1}}}},
                          "y", {Function("step", "x w", {"y = matmul x w"}, "y")}),
                 {{"w", RandomTensor({kFloat32, {150, 150}}, 2)}},
                 RandomTensor({kFloat32, {20, 150}}, 1));
}

TEST(Weights, StayIfARunReadsThemAsTheyAre) {
  const Watched watched(Function("", "x w", {"p = matmul x w", "y = add p w"}, "y"),
                        {{"w", RandomTensor({kFloat32, {150, 150}}, 2)}});
  ExpectPlanMatchesReference(watched.graph, {{"x", RandomTensor({kFloat32, {150, 150}}, 1)}}, 1e-4);
  EXPECT_FALSE(watched.AllLeftMemory());
}

TEST(Weights, OfSixteenBitsAreWidenedOnlyWhereTheyAreGathered) {
  const Tensor table = RandomTensor({kFloat16, {300, 70}}, 2);
  const Watched watched(
      Function("", "x w", {{"wide = cast w", {{"dtype", kFloat32}}}, "y = gather wide x"}, "y"),
      {{"w", table}});
  const Tensor rows = Tensor::FromInts({kInt64, {3}}, {299, 0, -7});
  ExpectPlanMatchesReference(watched.graph, {{"x", rows}}, 0);
  const auto session = Open(watched.graph);
  EXPECT_LT(OrRefuse(session->PlanFor({rows}))->executable->bytes(), 1.1 * table.bytes());
}

TEST(Weights, OfATiedEmbeddingAreHeldOnceInSixteenBits) {
  const Tensor table = RandomTensor({kBFloat16, {4101, 259}}, 2);
  const Tensor rows = Tensor::FromInts({kInt64, {3}}, {4100, 17, -7});
  const Graph by_rows =
      Function("", "x w", {"e = gather w x", "t = transpose w", "y = matmul e t"}, "y");
  const Graph by_columns =
      Function("", "x w", {"t = transpose w", "e = gather t x", "y = matmul e w"}, "y");
  ExpectHeldOnce(by_rows, {{"w", table}}, rows);
  ExpectHeldOnce(by_rows, {{"w", table.Cast(kFloat32)}}, rows);
  const Watched watched(by_columns, {{"w", table.Cast(kFloat32).Reshaped({259, 4101})}});
  ExpectPlanMatchesReference(watched.graph, {{"x", rows}}, 1e-4);
  const auto session = Open(watched.graph);
  EXPECT_LT(OrRefuse(session->PlanFor({rows}))->executable->bytes(), 1.2 * table.bytes());
}

TEST(Weights, ArePackedOnceForAllSessionsAndThreads) {
  constexpr int kThreads = 4;
  const Watched watched(Product(), {{"w", RandomTensor({kFloat32, {500, 500}}, 2)}});
  std::unique_ptr<runtime::Session> sessions[kThreads];
  const std::byte* packed[kThreads];
  std::latch start(kThreads);
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      sessions[thread] = Open(watched.graph);
      start.arrive_and_wait();
      const auto plan =
          OrRefuse(sessions[thread]->PlanFor({Tensor::Zeros({kFloat32, {30 + thread, 500}})}));
      packed[thread] = OnCpu(*plan).constants[0].data();
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_THAT(packed, ::testing::Each(packed[0]));
  EXPECT_TRUE(watched.AllLeftMemory());
}

TEST(StoreTicket, PassesTheWorkOnIfItsMakerGivesUp) {
  const runtime::Digest key = runtime::DigestOf("a value");
  std::optional<StoreTicket> first(key);
  const StoreTicket second(key);
  EXPECT_TRUE(first->is_maker());
  EXPECT_FALSE(second.is_maker());
  first.reset();
  second.Wait();
  EXPECT_FALSE(second.Value());
  StoreTicket third(key);
  ASSERT_TRUE(third.is_maker());
  const Tensor value = third.Deliver(Real(3));
  EXPECT_EQ(StoreTicket(key).Value().data(), value.data());
}

TEST(PlanCache, DropsOldPlansWhoseOwnConstantsAreLarge) {
  // What follows from a length alone takes 50 MB at the long ones.
  const auto session =
      Open(Function("", "x", {"ones = ones_like x", "t = cumsum ones", "y = multiply x t"}, "y"));
  const auto plan_for = [&](int64_t length) -> std::weak_ptr<const runtime::Plan> {
    return OrRefuse(session->PlanFor({Tensor::Uninitialized({kFloat64, {length}})}));
  };
  const auto first = plan_for(10);
  for (int64_t length = 11; length < 30; ++length) plan_for(length);
  EXPECT_FALSE(first.expired());
  const auto large = plan_for(6'300'000);
  for (int64_t more = 1; more <= 4; ++more) plan_for(6'300'000 + more);
  EXPECT_TRUE(large.expired());
}

}  // namespace
}  // namespace flatgrad::testing
