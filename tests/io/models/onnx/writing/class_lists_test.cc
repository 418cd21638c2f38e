// The classes that a classical model's file lists, after a new head or training on others.
#include "graph/signature.h"
#include "io/models/onnx/writing/writer.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/heads/new_head.h"
#include "tests/io/models/onnx/models.h"

namespace flatgrad {
namespace {

using onnx::AttributeProto;

onnx::ModelProto Written(const Graph& graph) {
  const ScratchFolder folder;
  OrRefuse(WriteOnnxWeights(graph, folder.Path("out.onnx")));
  onnx::ModelProto model;
  EXPECT_TRUE(model.ParseFromString(ContentsOf(folder.Path("out.onnx"))));
  return model;
}

TEST(ClassLists, OfALinearClassifierFollowANewHead) {
  onnx::ModelProto model = NewModel();
  AddInput(model, "x", {-1, 2});
  onnx::NodeProto& node = AddNode(model, "LinearClassifier", {"x"}, {"label", "p"}, "ai.onnx.ml");
  AddAttribute(node, "coefficients", AttributeProto::FLOATS).mutable_floats()->Resize(2, 1);
  AddAttribute(node, "intercepts", AttributeProto::FLOATS).add_floats(1);
  AttributeProto& labels = AddAttribute(node, "classlabels_ints", AttributeProto::INTS);
  labels.add_ints(-1);
  labels.add_ints(1);
  AddAttribute(node, "post_transform", AttributeProto::STRING).set_s("LOGISTIC");
  AddOutput(model, "label", {-1});
  AddOutput(model, "p", {-1, 2});
  Graph graph = ValueOrFail(Read(model));
  runtime::ReplaceHead(graph, graph.Find("p"), 3, 0, runtime::SessionEvaluator());
  model = Written(graph);
  const onnx::NodeProto& written = model.graph().node(0);
  EXPECT_EQ(written.attribute(0).floats_size(), 6);
  EXPECT_EQ(written.attribute(1).floats_size(), 3);
  EXPECT_THAT(written.attribute(2).ints(), ElementsAre(0, 1, 2));
  EXPECT_EQ(written.attribute(3).s(), "SOFTMAX");
  EXPECT_EQ(model.graph().output(1).type().tensor_type().shape().dim(1).dim_value(), 3);

  graph.EditSignature().ports.outputs["p"].classes = {{"4", "5", "9"}, {Authority::kUser}};
  const Ports ports = ValueOrFail(Read(Written(graph))).signature().ports;
  EXPECT_THAT(ports.outputs.at("label").classes.value().value, ElementsAre("4", "5", "9"));
  EXPECT_THAT(ports.outputs.at("p").class_numbers.value().value, ElementsAre(4, 5, 9));
}

TEST(ClassLists, OfAPerceptronTakeTheNamesThatItWasTrainedOn) {
  onnx::ModelProto model = NewModel();
  AddInput(model, "x", {-1, 1});
  AddFloats(model, "w", {1, 2}, {1, 2});
  TensorProto& list = AddTensor(model, "classes", {2}, TensorProto::STRING);
  for (const char* name : {"no", "yes"}) list.add_string_data(name);
  AddNode(model, "MatMul", {"x", "w"}, {"p"});
  SetInt(AddNode(model, "ArgMax", {"p"}, {"best"}), "axis", 1);
  AddNode(model, "ArrayFeatureExtractor", {"classes", "best"}, {"label"}, "ai.onnx.ml");
  AddOutput(model, "label");
  AddOutput(model, "p", {-1, 2});
  Graph graph = ValueOrFail(Read(model));
  EXPECT_THAT(Written(graph).graph().initializer(1).string_data(), ElementsAre("no", "yes"));
  runtime::ReplaceHead(graph, graph.Find("p"), 3, 0, runtime::SessionEvaluator());
  graph.EditSignature().ports.outputs["p"].classes = {{"a", "b", "c"}, {Authority::kUser}};
  EXPECT_THAT(Written(graph).graph().initializer(1).string_data(), ElementsAre("a", "b", "c"));
}

}  // namespace
}  // namespace flatgrad
