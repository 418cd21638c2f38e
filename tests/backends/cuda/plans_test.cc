// What the GPU's back end makes of small graphs, and how it runs them.
#include <thread>

#include "graph/mirror.h"
#include "tests/backends/cuda/helpers.h"

namespace flatgrad::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

class GpuPlans : public GpuTest {
 protected:
  std::string Layer(const std::string& x, const std::string& name, int64_t from, int64_t to) {
    return Apply("tanh", {Apply("add", {Apply("matmul", {x, Input(name, {from, to})}),
                                        Input(name + ".bias", {to})})});
  }
  std::string FailureOf(const NamedTensors& fed) {
    return std::string(Guarded([&] { Run(fed); }).message());
  }
};

TEST_F(GpuPlans, SiblingLayersShareTheirLaunches) {
  Input("x", {40, 32});
  std::vector<std::string> towers;
  for (int tower = 0; tower < 12; ++tower)
    towers.push_back(Layer("x", absl::StrCat("w", tower), 32, 32));
  const std::string sum =
      Apply("mergeadd", std::vector<absl::string_view>(towers.begin(), towers.end()));
  const cuda::GpuExecutable& plan = Check(Finish({sum}, /*gradient=*/true), fed_);
  EXPECT_EQ(StepsWith(plan, "matmul"), 36);
  EXPECT_LE(plan.launches.size(), 8);
}

TEST_F(GpuPlans, ALongChainIsCutIntoRepeatsThatFollowOneAnotherInABlock) {
  std::string x = Input("x", {16});
  for (int link = 0; link < 60; ++link) {
    x = Apply("tanh",
              {Apply("add", {Apply("multiply", {x, Input(absl::StrCat("gain", link), {16})}), x})});
  }
  const cuda::GpuExecutable& plan = Check(Finish({x}, /*gradient=*/true), fed_, 1e-3);
  EXPECT_GE(plan.list.steps.size(), 6);
  EXPECT_LE(plan.launches.size(), 3);
}

TEST_F(GpuPlans, BranchesRunSideBySideAndShareTheArenaInTurn) {
  settings_.library_product_flops = 0;
  std::string x = Input("x", {8, 8});
  for (int layer = 0; layer < 12; ++layer) x = Layer(x, absl::StrCat("w", layer), 8, 8);
  const cuda::GpuExecutable& plan = Check(Finish({x}, /*gradient=*/true), fed_, 1e-3);
  int64_t all_bytes = 0;
  for (const cuda::Buffer& buffer : plan.list.buffers)
    all_bytes += buffer.kind == cuda::Buffer::kArena ? buffer.bytes : 0;
  EXPECT_LT(plan.arena_bytes, all_bytes);
  EXPECT_TRUE(std::ranges::any_of(plan.launches,
                                  [](const cuda::Launch& launch) { return launch.stream > 0; }));
}

TEST_F(GpuPlans, OtherSizesUseTheSameKernel) {
  Start(Finish({Apply("exp", {Apply("add", {Input("x", {300, 8}), Input("row", {8})})})}));
  CUfunction first = PlanFor(fed_).launches.at(0).kernel;
  EXPECT_EQ(PlanFor({{"x", Tensor::Zeros({kFloat32, {77, 20}})},
                     {"row", Tensor::Zeros({kFloat32, {20}})}})
                .launches.at(0)
                .kernel,
            first);
}

TEST_F(GpuPlans, APrimitiveWithNoKernelRunsOnTheHostAndTheProfileSaysSo) {
  const std::string y =
      Apply("exp", {Apply("matrix_determinant", {Apply("tanh", {Input("x", {2, 3, 3})})})});
  Check(Finish({y}), fed_);
  EXPECT_THAT(
      session_->Measure(InputsFrom(fed_), 0).steps,
      ::testing::Contains(::testing::Field(&runtime::StepProfile::work, HasSubstr("on the host"))));
}

TEST_F(GpuPlans, ArraysOnTheDeviceStayThereWhateverTheirAddresses) {
  const Graph graph = Finish({Apply("exp", {Input("x", {1000})})});
  Start(graph);
  std::vector<std::vector<Tensor>> results;
  std::vector<Tensor> inputs;
  // More sets of addresses than graphs are kept, of which some are not aligned.
  for (int call = 0; call < 7; ++call) {
    const auto whole =
        std::make_shared<Tensor>(RandomTensor({kFloat32, {1010}}, call).On(*settings_.gpu));
    const std::shared_ptr<std::byte> part(
        whole, const_cast<std::byte*>(whole->mirror()->address()) + int64_t{4} * call);
    inputs.push_back(Tensor::Mirrored({kFloat32, {1000}},
                                      std::make_shared<Mirror>(*settings_.gpu, part, 4000, true)));
    ASSERT_EQ(
        session_->Run({inputs.back()}, results.emplace_back(1, runtime::StandInOn(settings_.gpu))),
        absl::OkStatus());
  }
  for (size_t call = 0; call < inputs.size(); ++call) {
    EXPECT_EQ(results[call][0].device(), settings_.gpu);
    EXPECT_TRUE(
        Close(results[call][0], RunReference(graph, {{"x", inputs[call].Clone()}})[0], 1e-6));
  }
  inputs[0].Set(3, 0);  // The host's change reaches the device, and the new result the host.
  ASSERT_EQ(session_->Run({inputs[0]}, results[0]), absl::OkStatus());
  EXPECT_EQ(results[0][0].DoubleAt(3), 1);
}

TEST_F(GpuPlans, AFaultNamesItsNodeAndLeavesTheSessionUsable) {
  const std::string rows = builder_.Apply(
      "gather", {Input("table", {5, 4}), Apply("neg", {Input("at", {600}, kInt64, 0, 4)})}, "rows");
  const Graph graph =
      Finish({rows, builder_.Apply("floormod", {"at", Input("by", {600}, kInt64, 1, 9)}, "rest")});
  Start(graph);
  for (int round = 0; round < 2; ++round) {  // The second is a replay.
    NamedTensors bad = {{"table", fed_["table"]}, {"at", fed_["at"].Clone()}, {"by", fed_["by"]}};
    bad["at"].Set(500, -77);
    bad["at"].Set(300, -99);
    EXPECT_THAT(FailureOf(bad), ContainsRegex("node \"rows\".*index 99 is out of range"));
    bad["at"] = fed_["at"];
    bad["by"] = Tensor::Zeros(fed_["by"].type());
    EXPECT_THAT(FailureOf(bad), ContainsRegex("node \"rest\".*division by zero"));
    EXPECT_TRUE(Run(fed_)[0].Identical(RunReference(graph, fed_)[0]));
  }
}

TEST_F(GpuPlans, TooLittleMemoryNamesTheLargestNodeAndLeavesTheSessionUsable) {
  const std::string outer =
      builder_.Apply("matmul", {Input("a", {4, 1}), Input("b", {1, 4})}, "outer");
  Start(Finish({Apply("matmul", {outer, "a"})}));
  constexpr int64_t kSide = 1 << 19;  // The square has a terabyte.
  EXPECT_THAT(FailureOf({{"a", Tensor::Zeros({kFloat32, {kSide, 1}})},
                         {"b", Tensor::Zeros({kFloat32, {1, kSide}})}}),
              ContainsRegex("node \"outer\".*out of memory"));
  EXPECT_EQ(FailureOf(fed_), "");
}

TEST_F(GpuPlans, AMemoryLimitIsMetByComputingAgain) {
  std::string x = Input("x", {512, 8});
  for (int layer = 0; layer < 12; ++layer) x = Layer(x, absl::StrCat("w", layer), 8, 8);
  const Graph graph = Finish({x}, /*gradient=*/true);
  Start(graph, INT64_MAX);
  const std::vector<Tensor> want = Run(fed_);
  const int64_t limit = PlanFor(fed_).bytes() - PlanFor(fed_).arena_bytes / 4;
  Start(graph, limit);
  EXPECT_LE(PlanFor(fed_).bytes(), limit);
  const std::vector<Tensor> got = Run(fed_);
  for (size_t index = 0; index < want.size(); ++index)
    EXPECT_TRUE(Close(got[index], want[index], 1e-5));
}

TEST_F(GpuPlans, ThreadsRunOneSessionAtOnce) {
  settings_.library_product_flops = settings_.library_convolution_flops = 0;
  const std::string y = Apply("conv", {Input("x", {1, 3, 4, 8}), Input("filters", {4, 3, 1, 1})});
  Start(Finish({Layer(y, "w", 8, 8)}));
  const Tensor want = Run(fed_)[0];
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int call = 0; call < 5; ++call) EXPECT_TRUE(Run(fed_)[0].Identical(want));
    });
  }
}

}  // namespace
}  // namespace flatgrad::testing
