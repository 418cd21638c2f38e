// The CPU's attention, in the forms that language models give it, against the op's definition.
#include <gmock/gmock.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <cmath>
#include <limits>

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/plans/executable.h"
#include "base/refusal.h"
#include "runtime/execute/sessions/session.h"
#include "tests/backends/cpu/kernels/targets.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using ::testing::ElementsAre;

constexpr double kLowest = std::numeric_limits<float>::lowest();
constexpr double kTolerance = 3e-5;

class CpuAttention : public ::testing::Test {
 protected:
  std::string Input(const std::string& name, Shape shape, double size = 1) {
    fed_[name] = RandomTensor({kFloat32, std::move(shape)}, fed_.size(), -size, size);
    return builder_.Input(name);
  }
  // Of bools if `low` is 0, and else of zeros and that.
  std::string Mask(int64_t queries, int64_t keys, double low,
                   absl::FunctionRef<bool(int64_t, int64_t)> sees) {
    std::vector<double> mask(queries * keys);
    for (int64_t i = 0; i < queries * keys; ++i) {
      mask[i] = sees(i / keys, i % keys) ? (low == 0 ? 1 : 0) : low;
    }
    return builder_.Constant(
        "mask", Tensor::FromDoubles({low == 0 ? kBool : kFloat32, {queries, keys}}, mask));
  }
  // Repeats each of 2 heads 3 times, as exporters write it.
  std::string Repeated(const std::string& x, int64_t keys, int64_t depth) {
    const std::string apart =
        builder_.Apply("reshape", {x}, "", {{"shape", Ints{2, 1, keys, depth}}});
    const std::string copies =
        builder_.Apply("broadcast_to", {apart}, "", {{"shape", Ints{2, 3, keys, depth}}});
    return builder_.Apply("reshape", {copies}, "", {{"shape", Ints{1, 6, keys, depth}}});
  }
  std::string Cache(const std::string& name, int64_t past, int64_t fresh, int64_t depth) {
    const std::string whole = builder_.Apply(
        "concat", {Input("past_" + name, {1, 2, past, depth}), Input(name, {1, 2, fresh, depth})},
        "", {{"axis", 2}});
    builder_.Output(whole);
    return Repeated(whole, past + fresh, depth);
  }
  // The graph so far, with attention as its last output.
  Graph Attend(GraphBuilder::Names operands, bool causal = false) {
    builder_.Output(builder_.Apply("attention", operands, "", {{"causal", causal}}));
    return Built(std::exchange(builder_, GraphBuilder()));
  }

  void ExpectRight(const Graph& graph, bool gradients = true) {
    NamedTensors fed = std::exchange(fed_, {});
    std::vector<Graph> graphs = {graph};
    if (gradients) graphs.push_back(GradientGraph(graph, fed));
    for (const Graph& each : graphs) {
      const std::vector<Tensor> want = RunReference(each, fed);
      kernels::ForEachTarget([&] { ExpectClose(RunPlan(each, fed), want, kTolerance); });
      ExpectTheSameOnAnyThreads(each, fed, runtime::HostBackend());
    }
  }

  static void ExpectClose(const std::vector<Tensor>& got, const std::vector<Tensor>& want,
                          double tolerance) {
    for (size_t i = 0; i < want.size(); ++i) {
      EXPECT_TRUE(Close(got[i], want[i], tolerance)) << "output " << i;
    }
  }

  static void ExpectTheSameOnAnyThreads(const Graph& graph, const NamedTensors& fed,
                                        const runtime::Backend& backend) {
    std::vector<Tensor> alone;
    for (const int threads : {1, 3, 8}) {
      const tbb::global_control allowed(tbb::global_control::max_allowed_parallelism, threads);
      tbb::task_arena(threads).execute([&] {
        if (threads == 1) alone = RunPlan(graph, fed, backend);
        ExpectClose(RunPlan(graph, fed, backend), alone, 0);
      });
    }
  }

  std::vector<std::string> StepsOf(const Graph& graph) {
    const auto session =
        OrRefuse(runtime::Session::Create(std::make_shared<Graph>(graph), graph.outputs));
    std::vector<Tensor> inputs;
    for (const Leaf* leaf : session->inputs()) inputs.push_back(fed_.at(graph.NameOf(leaf->value)));
    std::vector<std::string> names;
    for (const auto plan = OrRefuse(session->PlanFor(inputs));
         const auto& step : OnCpu(*plan).steps) {
      names.emplace_back(step.primitive != nullptr ? step.primitive->name() : "region");
    }
    return names;
  }

  GraphBuilder builder_;
  NamedTensors fed_;
};

TEST_F(CpuAttention, OneStepOverAGroupedCacheIsOneKernel) {
  for (const auto& [past, fresh, depth] :
       {std::tuple(256, 1, 16), std::tuple(130, 3, 19), std::tuple(2, 1, 3)}) {
    const Graph graph =
        Attend({Input("q", {1, 6, fresh, depth}), Cache("k", past, fresh, depth),
                Cache("v", past, fresh, 2 * depth), Input("bias", {6, fresh, past + fresh})});
    EXPECT_THAT(StepsOf(graph), ElementsAre("attention"));
    ExpectRight(graph);
  }
}

TEST_F(CpuAttention, GroupedKeysAreNotRepeatedForManyQueries) {
  const Graph graph = Attend({Input("q", {1, 6, 70, 8}), Repeated(Input("k", {2, 33, 8}), 33, 8),
                              Repeated(Input("v", {2, 33, 5}), 33, 5)},
                             /*causal=*/true);
  EXPECT_THAT(StepsOf(graph), ElementsAre("attention"));
  ExpectRight(graph);
}

TEST_F(CpuAttention, ALargeGroupOfFewQueriesFillsSeveralTiles) {
  ExpectRight(
      Attend({Input("q", {2, 19, 7, 4}), Input("k", {2, 1, 140, 4}), Input("v", {2, 1, 140, 3})}));
}

TEST_F(CpuAttention, FewQueriesOfManyHeadsNeedNoSpans) {
  ExpectRight(
      Attend({Input("q", {130, 2, 3}), Input("k", {130, 70, 3}), Input("v", {130, 70, 2})}));
}

TEST_F(CpuAttention, TakesRowsThatCrowdTheCaches) {
  const auto narrow = [&](const std::string& name, int64_t width) {
    return builder_.Apply("slice", {Input(name, {9, 512})}, "",
                          {{"starts", 0}, {"ends", width}, {"axes", 1}});
  };
  ExpectRight(Attend({Input("q", {20, 67}), narrow("k", 67), narrow("v", 70)}));
}

// The first queries see no key at all, and so weigh all of them unless those are hidden.
TEST_F(CpuAttention, LeavesOutOnlyTheKeysThatDoNotCount) {
  for (const double low : {0.0, -HUGE_VAL, kLowest}) {
    for (const int64_t queries : {5, 131}) {
      SCOPED_TRACE(absl::StrCat(queries, " queries, masked by ", low));
      const auto in_window = [](int64_t i, int64_t j) {
        return i > 1 && j > i + 60 && j < i + 151;
      };
      ExpectRight(Attend({Input("q", {queries, 5}), Input("k", {301, 5}), Input("v", {301, 3}),
                          Mask(queries, 301, low, in_window)}));
    }
  }
}

TEST_F(CpuAttention, ADarkKeyCountsIfItsScoreIsHighEnough) {
  const Graph graph = Attend({Input("q", {20, 1}), Input("k", {90, 1}), Input("v", {90, 2}),
                              Mask(1, 90, -1e4, [](int64_t, int64_t j) { return j < 20; })});
  fed_["q"].Set(7, 1);
  fed_["k"].Set(80, 2e4);
  EXPECT_EQ(RunPlan(graph, fed_)[0].DoubleAt(14), fed_["v"].DoubleAt(160));
  const Graph gradients = GradientGraph(graph, fed_);
  EXPECT_TRUE(Close(RunPlan(gradients, fed_)[2], RunReference(gradients, fed_)[2], kTolerance));
}

TEST_F(CpuAttention, AnAddedMaskHidesNoNan) {
  for (const char* operand : {"k", "v"}) {
    const Graph graph = Attend({Input("q", {20, 1}), Input("k", {90, 1}), Input("v", {90, 1}),
                                Mask(1, 90, -HUGE_VAL, [](int64_t, int64_t j) { return j < 20; })});
    fed_[operand].Set(80, NAN);
    EXPECT_THAT(RunPlan(graph, fed_)[0].ToDoubles(), ::testing::Each(::testing::IsNan()));
  }
}

TEST_F(CpuAttention, RoundsToBfloat16WhereThatIsAskedForAndFaster) {
  const runtime::Backend& rounding = runtime::HostBackend(runtime::Precision::kBrainFloat);
  const Graph forward =
      Attend({Input("q", {2, 131, 17}), Input("k", {1, 201, 17}), Input("v", {1, 201, 35}),
              Mask(131, 201, 0, [](int64_t i, int64_t j) { return j > 20 && j < i + 45; })});
  fed_["v"].Set(20 * 35, NAN);  // Hidden, but one of a pair with a key that is not.
  for (const Graph& graph : {forward, GradientGraph(forward, fed_)}) {
    const std::vector<Tensor> got = RunPlan(graph, fed_, rounding);
    const std::vector<Tensor> want = RunReference(graph, fed_);
    ExpectClose(got, want, 3e-2);
    EXPECT_EQ(static_cast<bool>(Close(got[0], want[0], kTolerance)),
              kernels::FindPairBlocks() == nullptr);
    ExpectTheSameOnAnyThreads(graph, fed_, rounding);
  }
}

}  // namespace
}  // namespace flatgrad::testing
