// What an ONNX file, and the configuration beside it, say of inputs and outputs.
#include "graph/signature.h"
#include "io/models/onnx/writing/writer.h"
#include "tests/io/models/onnx/models.h"

namespace flatgrad {
namespace {

using onnx::AttributeProto;

TEST(OnnxPorts, HaveTheirSamplesOnTheAxisThatIsNamedSo) {
  onnx::ModelProto model = NewModel();
  AddInput(model, "x", {12, -1, -1});
  auto& type = *model.mutable_graph()->mutable_input(0)->mutable_type()->mutable_tensor_type();
  type.mutable_shape()->mutable_dim(1)->set_dim_param("batch_size");
  type.mutable_shape()->mutable_dim(2)->set_dim_param("batch_size*heads");
  AddOutput(model, "x");
  EXPECT_EQ(ValueOrFail(Read(model)).signature().ports.BatchAxisOf("x"), 1);
}

TEST(OnnxPorts, KeepAClassifiersClasses) {
  onnx::ModelProto model = NewModel();
  AddInput(model, "x", {-1, 1});
  onnx::NodeProto& node = AddNode(model, "LinearClassifier", {"x"}, {"label", "s"}, "ai.onnx.ml");
  AddAttribute(node, "coefficients", AttributeProto::FLOATS).add_floats(1);
  AttributeProto& labels = AddAttribute(node, "classlabels_ints", AttributeProto::INTS);
  labels.add_ints(-1);
  labels.add_ints(7);
  AddNode(model, "Identity", {"s"}, {"scores"});
  AddOutput(model, "label");
  AddOutput(model, "scores");
  const Ports ports = ValueOrFail(Read(model)).signature().ports;
  EXPECT_TRUE(ports.inputs.at("x").scales_itself);
  EXPECT_EQ(ports.outputs.at("label").kind.value().value, OutputKind::kLabel);
  EXPECT_THAT(ports.outputs.at("scores").classes.value().value, ElementsAre("-1", "7"));
  EXPECT_THAT(ports.outputs.at("scores").class_numbers.value().value, ElementsAre(-1, 7));
}

TEST(OnnxPorts, TakeAForestsSharesForProbabilities) {
  const auto kind_with = [](float weight) {
    onnx::ModelProto model = NewModel();
    AddInput(model, "x", {-1, 1});
    auto& node = AddNode(model, "TreeEnsembleClassifier", {"x"}, {"label", "s"}, "ai.onnx.ml");
    for (const char* name :
         {"nodes_treeids", "nodes_nodeids", "nodes_featureids", "nodes_truenodeids",
          "nodes_falsenodeids", "class_treeids", "class_nodeids", "class_ids"}) {
      AddAttribute(node, name, AttributeProto::INTS).add_ints(0);
    }
    AddAttribute(node, "nodes_modes", AttributeProto::STRINGS).add_strings("LEAF");
    AddAttribute(node, "nodes_values", AttributeProto::FLOATS).add_floats(0);
    AddAttribute(node, "class_weights", AttributeProto::FLOATS).add_floats(weight);
    AttributeProto& labels = AddAttribute(node, "classlabels_int64s", AttributeProto::INTS);
    for (const int label : {4, 5, 6}) labels.add_ints(label);
    AddNode(model, "Identity", {"s"}, {"scores"});
    AddOutput(model, "scores");
    const auto kind = ValueOrFail(Read(model)).signature().ports.outputs.at("scores").kind;
    return kind ? kind->value : OutputKind::kValue;
  };
  EXPECT_EQ(kind_with(1), OutputKind::kProbabilities);
  EXPECT_NE(kind_with(-2), OutputKind::kProbabilities);
}

TEST(OnnxPorts, TakeClassesFromAConfigurationThatFitsTheLastLayer) {
  onnx::ModelProto model = NewModel();
  AddInput(model, "x", {-1, 1});
  AddFloats(model, "w", {1, 2}, {1, 2});
  AddNode(model, "MatMul", {"x", "w"}, {"y"});
  AddOutput(model, "y");
  const auto classes_with = [&](const std::string& config) {
    const ScratchFolder folder;
    folder.Write("config.json", config);
    const Graph graph = ValueOrFail(LoadGraph(folder.Write("m.onnx", model.SerializeAsString())));
    const auto& classes = graph.signature().ports.outputs.at("y").classes;
    return classes ? classes->value : Names();
  };
  EXPECT_THAT(classes_with(R"({"id2label": {"1": "yes", "0": "no"}})"), ElementsAre("no", "yes"));
  for (const char* other : {R"({"id2label": {"0": "a", "1": "b", "2": "c"}})",
                            R"({"id2label": {"0": "LABEL_0", "1": "LABEL_1"}})", "[1]", "{"}) {
    EXPECT_THAT(classes_with(other), ElementsAre()) << other;
  }
}

TEST(OnnxPorts, AFileLeavesTrainingModeOnceItsGraphHas) {
  onnx::ModelProto model = NewModel();
  AddInput(model, "x", {-1, 1});
  for (const char* name : {"scale", "bias", "mean", "variance"}) AddFloats(model, name, {1}, {1});
  AddTensor(model, "on", {}, TensorProto::BOOL).add_int32_data(1);
  SetInt(AddNode(model, "BatchNormalization", {"x", "scale", "bias", "mean", "variance"},
                 {"h", "new_mean", "new_variance"}),
         "training_mode", 1);
  AddNode(model, "Dropout", {"h", "", "on"}, {"y"});
  AddOutput(model, "y");
  Graph graph = ValueOrFail(Read(model));
  const ScratchFolder folder;
  const auto written = [&] {
    OrRefuse(WriteOnnxWeights(graph, folder.Path("out.onnx")));
    EXPECT_TRUE(model.ParseFromString(ContentsOf(folder.Path("out.onnx"))));
    return Ints{model.graph().node(0).output_size(), model.graph().node(0).attribute(0).i(),
                model.graph().node(1).input_size()};
  };
  EXPECT_THAT(written(), ElementsAre(3, 1, 3));
  graph.EditSignature().ports.switched_off = {{"h", {}}, {"y", {}}};
  EXPECT_THAT(written(), ElementsAre(1, 0, 2));
  EXPECT_EQ(ValueOrFail(Read(model)).signature().ports.switched_off.size(), 2);
}

}  // namespace
}  // namespace flatgrad
