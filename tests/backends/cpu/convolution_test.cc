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

TEST(ConvolutionLowering, TakesABorderOfZerosAsItsPadding) {
  for (const int groups : {1, 8}) {
    for (const double value : {0.0, 1.0}) {
      GraphBuilder builder;
      const std::string padded =
          builder.Apply("pad", {builder.Input("x")}, "",
                        {{"pads", Ints{0, 4, 1, 0, 0, 0, 2, 0}}, {"value", value}});
      const std::string images =
          builder.Apply("transpose", {padded}, "", {{"permutation", Ints{0, 3, 1, 2}}});
      builder.Output(
          builder.Apply("conv", {images, builder.Input("w")}, "",
                        {{"group", groups}, {"strides", Ints{2, 1}}, {"pads", Ints{1}}}));
      const Graph graph = Built(std::move(builder));
      NamedTensors fed = {{"x", RandomTensor({kFloat32, {2, 7, 6, 8}}, 1)},
                          {"w", RandomTensor({kFloat32, {8, 8 / groups, 3, 3}}, 2)}};
      KernelsOf(graph, fed);
      KernelsOf(GradientGraph(graph, fed), fed);
    }
  }
}

struct MobileBlock {
  absl::string_view activation;
  Attrs window;
  bool pools = false;       // The result is also averaged.
  bool shows_wide = false;  // The images between the layers are an output too.

  std::vector<std::string> Kernels() const {
    GraphBuilder builder;
    const auto weight = [&](const std::string& name, Shape shape) {
      return builder.Constant(name, RandomTensor({kFloat32, std::move(shape)}, name.size()));
    };
    const std::string x =
        builder.Apply("transpose", {builder.Input("x")}, "", {{"permutation", Ints{0, 3, 1, 2}}});
    const std::string wide = builder.Apply(
        activation,
        {builder.Apply("conv", {x, weight("w", {150, 5, 1, 1}), weight("bias", {150})})});
    Attrs attrs = window;
    attrs.Set("group", 150);
    const std::string y = builder.Apply("conv", {wide, weight("dw", {150, 1, 3, 3})}, "", attrs);
    builder.Output(builder.Apply("relu", {y}));
    if (pools) builder.Output(builder.Apply("reduce_sum", {y}, "", {{"axes", Ints{0, 2, 3}}}));
    if (shows_wide) builder.Output(wide);
    return KernelsOf(Built(std::move(builder)),
                     {{"x", RandomTensor({kFloat32, {3, 22, 21, 5}}, 1)}});
  }
};

TEST(ConvolutionLowering, JoinsADepthwiseLayerWithTheOneThatWidensItsInput) {
  for (const MobileBlock& block :
       {MobileBlock{"relu", {{"pads", Ints{1}}}, /*pools=*/true},
        MobileBlock{"hardswish", {{"strides", Ints{2}}, {"pads", Ints{0, 0, 1, 1}}}},
        MobileBlock{"relu",
                    {{"strides", Ints{7, 1}}, {"dilations", Ints{2}}, {"pads", Ints{6}}}}}) {
    EXPECT_THAT(block.Kernels(), ElementsAre("expanded_conv_forward")) << block.activation;
  }
}

TEST(ConvolutionLowering, KeepsWideImagesThatSomethingElseReads) {
  EXPECT_THAT((MobileBlock{.activation = "relu", .shows_wide = true}.Kernels()),
              ElementsAre("packed_conv_forward", "packed_conv_forward"));
}

// For the direct method, Winograd's and chunks.
TEST(ConvolutionLowering, HoldsWeightsOfSixteenBitsInAsMany) {
  for (const auto& [channels, stride, dtype] :
       {std::tuple(12, 2, kFloat16), std::tuple(48, 1, kBFloat16), std::tuple(70, 2, kFloat16)}) {
    GraphBuilder builder;
    const Tensor weights = RandomTensor({dtype, {140, channels, 3, 3}}, 2);
    const std::string w =
        builder.Apply("cast", {builder.Constant("w", weights)}, "", {{"dtype", kFloat32}});
    const std::string x = builder.Apply(channels == 70 ? "relu" : "identity", {builder.Input("x")});
    builder.Output(builder.Apply("conv", {x, w}, "", {{"strides", Ints{stride}}}));
    const auto graph = std::make_shared<Graph>(Built(std::move(builder)));
    const Tensor images = RandomTensor({kFloat32, {1, channels, 18, 18}}, 1);
    ExpectPlanMatchesReference(*graph, {{"x", images}}, 2e-5);
    const auto plan =
        OrRefuse(OrRefuse(runtime::Session::Create(graph, graph->outputs))->PlanFor({images}));
    ASSERT_EQ(OnCpu(*plan).constants.size(), 1);
    EXPECT_LT(OnCpu(*plan).constants[0].bytes(), 1.1 * weights.bytes());
  }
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
