// How convolutions, and products that are done as convolutions, are lowered.
#include <gmock/gmock.h>

#include "backends/cpu/plans/executable.h"
#include "base/memory.h"
#include "base/refusal.h"
#include "runtime/execute/sessions/session.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsSupersetOf;

// Holds a plan against the reference evaluator, and lists its kernels.
std::vector<std::string> KernelsOf(const Graph& graph, const NamedTensors& fed) {
  ExpectPlanMatchesReference(graph, fed, 2e-5);
  const auto session =
      OrRefuse(runtime::Session::Create(std::make_shared<Graph>(graph), graph.outputs));
  std::vector<Tensor> inputs;
  for (const Leaf* leaf : session->inputs()) inputs.push_back(fed.at(graph.NameOf(leaf->value)));
  std::vector<std::string> names;
  for (const auto plan = OrRefuse(session->PlanFor(inputs));
       const auto& step : OnCpu(*plan).steps) {
    if (step.primitive != nullptr) names.emplace_back(step.primitive->name());
  }
  return names;
}

Graph Layer(absl::string_view activation, bool transposed) {
  GraphBuilder builder;
  const std::string x = builder.Apply(activation, {builder.Input("x")});
  const std::string y =
      builder.Apply("matmul", {x, builder.Input("w")}, "", {{"transpose_b", transposed}});
  builder.Output(builder.Apply(activation, {y}));
  return Built(std::move(builder));
}

TEST(ConvolutionLowering, SkipsTheZerosOfAReluInAllThreeProductsOfALayer) {
  for (const bool transposed : {false, true}) {
    NamedTensors fed = {
        {"x", RandomTensor({kFloat32, {2, 200, 128}}, 1)},
        {"w", RandomTensor({kFloat32, transposed ? Shape{130, 128} : Shape{128, 130}}, 2)}};
    const Graph gradients = GradientGraph(Layer("relu", transposed), fed);
    EXPECT_THAT(KernelsOf(gradients, fed),
                IsSupersetOf(
                    {"packed_conv_forward", "packed_conv_input_gradient", "conv_weight_gradient"}));
  }
}

TEST(ConvolutionLowering, LeavesOtherProductsAlone) {
  NamedTensors fed = {{"x", RandomTensor({kFloat32, {400, 128}}, 1)},
                      {"w", RandomTensor({kFloat32, {128, 130}}, 2)}};
  EXPECT_THAT(KernelsOf(Layer("tanh", false), fed), ElementsAre("matmul"));
  fed["x"] = RandomTensor({kFloat32, {5, 128}}, 1);
  EXPECT_THAT(KernelsOf(Layer("relu", false), fed), ElementsAre("matmul"));
}

// The weights come back from each layout with the same bits.
TEST(ConvolutionLowering, UnpacksWhatItPacked) {
  struct Case {
    const char* op;
    Shape x;
    Shape w;
    Attrs attrs;
  };
  for (const auto& [op, x, w, attrs] :
       {Case{"conv", {1, 3, 40, 40}, {35, 3, 3, 3}, {{"strides", Ints{2}}}},
        Case{"conv", {1, 70, 14, 14}, {131, 70, 3, 3}, {{"strides", Ints{2}}, {"pads", Ints{1}}}},
        Case{"conv", {1, 19, 9, 9}, {19, 1, 3, 3}, {{"group", 19}}},
        Case{"conv_transpose", {1, 9, 50}, {9, 1, 21}, {{"strides", Ints{4}}}}}) {
    GraphBuilder builder;
    builder.Output(builder.Apply(
        op, {builder.Apply("relu", {builder.Input("x")}), builder.Input("w")}, "", attrs));
    const auto graph = std::make_shared<Graph>(Built(std::move(builder)));
    const Tensor weights = RandomTensor({kFloat32, w}, 2);
    const auto session = OrRefuse(runtime::Session::Create(graph, graph->outputs));
    const auto plan = OrRefuse(session->PlanFor({RandomTensor({kFloat32, x}, 1), weights}));
    const auto& steps = OnCpu(*plan).steps;
    const auto pack = std::ranges::find_if(steps, [](const cpu::Step& step) {
      return step.primitive != nullptr && step.primitive->Unpacks();
    });
    ASSERT_NE(pack, steps.end()) << op;
    Tensor packed = Tensor::Uninitialized(pack->primitive->Infer({weights.type()})[0]);
    const auto scratch = AllocateAligned(pack->kernel.needs.thread_scratch_bytes);
    const auto* from = weights.data<std::byte>();
    auto* to = packed.mutable_data<std::byte>();
    const kernels::Workers workers(1, scratch.get(), 0);
    pack->kernel.run(cpu::KernelCall{{&from, &to}, nullptr, workers, nullptr, ops::RunControl()});
    Tensor restored = Tensor::Uninitialized(weights.type());
    pack->primitive->Unpack(packed, restored);
    EXPECT_TRUE(Close(restored, weights, 0)) << op;
  }
}

}  // namespace
}  // namespace flatgrad::testing
