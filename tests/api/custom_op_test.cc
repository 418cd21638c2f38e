#include "tests/api/helpers.h"

namespace flatgrad {
namespace {

using testing::ElementsAre;
using testing::FloatNear;

// Writes f(each input's element..., attribute "scale") to the first output.
CustomOp::Kernel Each(std::function<float(const Floats&, float)> formula) {
  return [formula](const OpCall& call) {
    const absl::Span<float> results = call.outputs[0].mutable_values<float>();
    for (size_t index = 0; index < results.size(); ++index) {
      Floats operands;
      for (const Array& input : call.inputs) operands.push_back(input.values<float>()[index]);
      results[index] = formula(operands, *call.attributes.at("scale").get<double>());
    }
    return absl::OkStatus();
  };
}

// scale * x^2
CustomOp Parabola() {
  return {.name = "parabola",
          .attributes = {{"scale", 1.0}},
          .forward = Each([](const Floats& x, float scale) { return scale * x[0] * x[0]; }),
          .backward = Each([](const Floats& x, float scale) { return 2 * scale * x[0] * x[1]; })};
}

Model Calling(const CustomOp& op, const Options& attributes = {}) {
  Builder net;
  net.Output(net.Apply(op.name, {net.Input("x")}, attributes, "y"));
  return Must(Must(net.Build()).WithOp(op));
}

TEST(CustomOp, RunsAndDifferentiatesWithItsAttributes) {
  const Model model = Calling(Parabola(), {{"scale", 3}});
  const Arrays inputs = {{"x", Vector({1, -2})}};
  EXPECT_THAT(FloatsOf(Must(model.Run(inputs)).at("y")), ElementsAre(3, 12));
  EXPECT_THAT(FloatsOf(Must(model.Grad(inputs, {{"wrt", "x"}})).at("x")), ElementsAre(6, -12));
  EXPECT_ERROR(Calling(Parabola(), {{"scael", 3}}).Run(inputs), "Did you mean \"scale\"?");
  EXPECT_ERROR(model.Run({{"x", {std::vector<double>{1}, {1}}}}), "offers only float32");
}

TEST(CustomOp, ComputesHalvesInFloat32) {
  const uint16_t two = 0x4000;
  const Arrays results =
      Must(Calling(Parabola()).Run({{"x", {ElementType::kFloat16, {}, &two, sizeof two}}}));
  EXPECT_EQ(results.at("y").dtype(), ElementType::kFloat16);
  EXPECT_EQ(*static_cast<const uint16_t*>(results.at("y").data()), 0x4400);
}

TEST(CustomOp, HasASecondDerivativeOnlyIfItsPartnerHasAPartner) {
  const Arrays x = {{"x", Vector({5})}};
  const Arrays tangent = {{"x", Vector({1})}};
  CustomOp op = Parabola();
  EXPECT_ERROR(Calling(op).Hvp(x, tangent), "\"parabola_bp\" has no backward function");
  const CustomOp partner = {
      .name = "parabola_bp",
      .inputs = 2,
      .forward = std::exchange(op.backward, nullptr),
      .backward = Each([](const Floats& in, float scale) { return 2 * scale * in[1] * in[2]; })};
  const Model model = Must(Calling(op, {{"scale", 3}}).WithOp(partner));
  EXPECT_THAT(FloatsOf(Must(model.Hvp(x, tangent)).at("x")), ElementsAre(6));
}

TEST(CustomOp, ShapesItsOutputsAndFillsOnesThatNobodyReads) {
  const CustomOp op = {
      .name = "copy_and_count",
      .outputs = 2,
      .infer =
          [](absl::Span<const ArrayType>, const Options&, absl::Span<ArrayType> outputs) {
            outputs[1] = {ElementType::kInt64, {}};
            return absl::OkStatus();
          },
      .forward =
          [](const OpCall& call) {
            std::ranges::copy(call.inputs[0].values<float>(),
                              call.outputs[0].mutable_values<float>().begin());
            call.outputs[1].mutable_values<int64_t>()[0] += call.inputs[0].shape()[0];
            return absl::OkStatus();
          },
      .backward =
          [](const OpCall& call) {
            std::ranges::copy(call.inputs[1].values<float>(),
                              call.outputs[0].mutable_values<float>().begin());
            return absl::OkStatus();
          }};
  Builder net;
  net.Node(op.name, {net.Input("x")}, {"", "count"});
  const Arrays x = {{"x", Vector({7, 8, 9})}};
  const Model model = Must(Must(net.Build()).WithOp(op));
  EXPECT_THAT(Must(model.Run(x, {{"output", "count"}})).at("count").values<int64_t>(),
              ElementsAre(3));
  EXPECT_THAT(FloatsOf(Must(Calling(op).Grad(x, {{"wrt", "x"}})).at("x")), ElementsAre(1, 1, 1));
}

TEST(CustomOp, FailsUnderItsNodesName) {
  const auto fails = [](const OpCall&) -> absl::Status { throw std::runtime_error("no luck"); };
  EXPECT_ERROR(Calling({.name = "f", .forward = fails}).Run({{"x", Vector({1})}}),
               "node \"y\" (f): no luck");
  EXPECT_ERROR(Line().WithOp({.name = "f"}), "no forward function");
  EXPECT_ERROR(Line().WithOp({.name = "relu", .forward = fails}), "built-in");
  EXPECT_ERROR(Calling(Parabola()).WithOp(Parabola()), "defined twice");
}

TEST(CustomOp, IsCheckedInFloat32) {
  const Arrays inputs = {{"x", Vector({1, -2, 0.5})}};
  CustomOp op = Parabola();
  EXPECT_THAT(Must(Check(Calling(op), inputs)).faults, testing::IsEmpty());
  op.backward = Each([](const Floats& x, float) { return 2.1F * x[0] * x[1]; });
  const CheckReport report = Must(Check(Calling(op), inputs));
  ASSERT_EQ(report.faults.size(), 1) << report.text;
  EXPECT_EQ(report.faults[0].node, "y");
  EXPECT_EQ(report.faults[0].input, 0);
}

// One field of a protobuf message, for a payload under 128 bytes.
std::string Field(int number, const std::string& payload) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(payload.size())} +
         payload;
}

TEST(Plugin, BindsToAnOnnxNodeOfACustomDomain) {
  using namespace std::string_literals;
  const std::string beta = Field(1, "beta") + "\x15\0\0\0\x40\xA0\x01\x01"s;  // The FLOAT 2.
  const std::string node =
      Field(1, "x") + Field(2, "y") + Field(4, "Swish") + Field(5, beta) + Field(7, "sample");
  const std::string graph = Field(1, node) + Field(11, Field(1, "x")) + Field(12, Field(1, "y"));
  const std::string file = "\x08\x08" + Field(7, graph) + Field(8, "\x10\x11");
  const Model bare = Must(Model::LoadFromMemory(file));
  const Arrays inputs = {{"x", Vector({1})}};
  EXPECT_ERROR(bare.Run(inputs), "unsupported op \"sample::Swish\"");
  const Model model = Must(bare.WithPlugin(FLATGRAD_PLUGIN));
  EXPECT_THAT(FloatsOf(Must(model.Run(inputs)).at("y")), ElementsAre(FloatNear(0.880797, 1e-6)));
  EXPECT_ERROR(model.Run({{"x", {std::vector<int>{1}, {1}}}}), "x must be floats");
}

TEST(Plugin, MustBeOne) {
  EXPECT_ERROR(Line().WithPlugin("samples/line.json"), "samples/line.json: cannot load it");
  EXPECT_ERROR(Line().WithPlugin(FLATGRAD_LIBRARY), "does not export flatgrad_plugin_op");
}

}  // namespace
}  // namespace flatgrad
