// Inputs and outputs that are no tensors of numbers.
#include <gmock/gmock.h>

#include "tests/io/models/onnx/rules/one_node.h"

namespace flatgrad {
namespace {

using ::testing::ElementsAre;

onnx::TypeProto& AddUntypedInput(onnx::ModelProto& model, const std::string& name) {
  onnx::ValueInfoProto& input = *model.mutable_graph()->add_input();
  input.set_name(name);
  return *input.mutable_type();
}

TEST(OnnxModelPorts, ASequenceGoesInAndOutAsItsItemsAndShapes) {
  onnx::ModelProto model = NewModel();
  AddUntypedInput(model, "s")
      .mutable_sequence_type()
      ->mutable_elem_type()
      ->mutable_tensor_type()
      ->set_elem_type(TensorProto::FLOAT);
  AddInput(model, "x", {1});
  AddNode(model, "SequenceInsert", {"s", "x"}, {"longer"});
  AddNode(model, "Identity", {"longer"}, {"y"});
  AddOutput(model, "y");
  const Graph graph = OrRefuse(Read(model));
  EXPECT_THAT(NamesOf(graph, graph.outputs), ElementsAre("y.items", "y.shapes"));
  const std::vector<Tensor> y =
      testing::RunPlan(graph, {{"s.items", TensorOf({2}, {1, 2})},
                               {"s.shapes", TensorOf({1, 2}, {1, 2}, kInt64)},
                               {"x", TensorOf({1}, {3})}});
  EXPECT_THAT(y[0].ToDoubles(), ElementsAre(1, 2, 3));
  EXPECT_THAT(y[1].ToDoubles(), ElementsAre(1, 2, 1, 1));
}

TEST(OnnxModelPorts, AnOptionalInputHasAFlag) {
  onnx::ModelProto model = NewModel();
  AddUntypedInput(model, "o")
      .mutable_optional_type()
      ->mutable_elem_type()
      ->mutable_tensor_type()
      ->set_elem_type(TensorProto::FLOAT);
  AddNode(model, "OptionalGetElement", {"o"}, {"y"});
  AddOutput(model, "y");
  const auto run = [&](double present) {
    return testing::RunPlan(
        OrRefuse(Read(model)),
        {{"o.value", TensorOf({1}, {3})}, {"o.present", Tensor::Scalar(kBool, present)}})[0];
  };
  EXPECT_THAT(run(1).ToDoubles(), ElementsAre(3));
  ExpectRefusal(Guarded([&] { run(0); }), {"the optional is empty"});
}

TEST(OnnxModelPorts, AClassifierWhoseLabelsAreWordsGivesItsScores) {
  onnx::ModelProto model = NewModel();
  AddInput(model, "x", {1, 1});
  SetAttributes(AddNode(model, "LinearClassifier", {"x"}, {"label", "scores"}, "ai.onnx.ml"),
                {{"coefficients", std::vector<double>{1, 2}},
                 {"classlabels_strings", std::vector<std::string>{"no", "yes"}}});
  Declare(*model.mutable_graph()->add_output(), "label", {1}, TensorProto::STRING);
  AddOutput(model, "scores", {1, 2});
  const Graph graph = OrRefuse(Read(model));
  EXPECT_THAT(NamesOf(graph, graph.outputs), ElementsAre("scores"));
  EXPECT_THAT(testing::RunPlan(graph, {{"x", TensorOf({1, 1}, {3})}})[0].ToDoubles(),
              ElementsAre(3, 6));
}

}  // namespace
}  // namespace flatgrad
