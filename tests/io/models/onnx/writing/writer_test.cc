#include "io/models/onnx/writing/writer.h"

#include "graph/signature.h"
#include "tests/io/models/onnx/models.h"

namespace flatgrad {
namespace {

class OnnxWriter : public ::testing::Test {
 protected:
  // y = x w + b, for 2 features and 3 classes.
  OnnxWriter() {
    AddInput(model_, "x", {-1, 2});
    AddFloats(model_, "w", {2, 3}, {1, 2, 3, 4, 5, 6});
    AddNode(model_, "MatMul", {"x", "w"}, {"h"});
    AddNode(model_, "Add", {"h", "b"}, {"y"});
    MakeExternal(AddTensor(model_, "b", {3}), {{"location", "b.bin"}});
    folder_.Write("b.bin", BytesOfFloats({7, 8, 9}));
    AddOutput(model_, "y", {-1, 3});
    Declare(*model_.mutable_graph()->add_value_info(), "h", {-1, 3});
  }

  Graph Load() {
    return ValueOrFail(LoadGraph(folder_.Write("in.onnx", model_.SerializeAsString())));
  }

  static void Set(Graph& graph, const std::string& name, const Shape& shape,
                  const std::vector<double>& values) {
    graph.FindLeaf(graph.Find(name))->data = Tensor::FromDoubles({kFloat32, shape}, values);
  }

  onnx::ModelProto Write(const Graph& graph) {
    const ScratchFolder elsewhere;
    EXPECT_EQ(WriteOnnxWeights(graph, elsewhere.Path("out.onnx")), absl::OkStatus());
    EXPECT_THAT(elsewhere.List(), ElementsAre("out.onnx"));
    onnx::ModelProto written;
    EXPECT_TRUE(written.ParseFromString(ContentsOf(elsewhere.Path("out.onnx"))));
    return written;
  }

  ScratchFolder folder_;
  onnx::ModelProto model_ = NewModel();
};

TEST_F(OnnxWriter, ChangesTheWeightsAndNothingElse) {
  AddFloats(model_, "large", {2000}, std::vector<float>(2000, 3));
  Graph graph = Load();
  Set(graph, "w", {2, 3}, {6, 5, 4, 3, 2, 1});
  onnx::ModelProto written = Write(graph);
  model_.mutable_graph()->clear_initializer();
  AddFloats(model_, "w", {2, 3}, {6, 5, 4, 3, 2, 1});
  AddFloats(model_, "b", {3}, {7, 8, 9});
  AddFloats(model_, "large", {2000}, std::vector<float>(2000, 3));
  EXPECT_EQ(written.metadata_props(0).key(), "flatgrad.data");
  written.clear_metadata_props();
  EXPECT_EQ(written.SerializeAsString(), model_.SerializeAsString());
}

TEST_F(OnnxWriter, MayReplaceTheOriginal) {
  Graph graph = Load();
  Set(graph, "b", {3}, {0.5, 1.5, 2.5});
  const std::string path = folder_.Path("in.onnx");
  ASSERT_TRUE(WriteOnnxWeights(graph, path).ok());
  EXPECT_THAT(ValuesOf(ValueOrFail(LoadGraph(path)), "b"), ElementsAre(0.5, 1.5, 2.5));
}

TEST_F(OnnxWriter, CorrectsTheShapesThatFollowFromANewHead) {
  AddInput(model_, "b", {3});
  AddOutput(model_, "h", {3, 3});
  Graph graph = Load();
  Set(graph, "w", {2, 1}, {1, 2});
  Set(graph, "b", {1}, {3});
  auto& outputs = graph.EditSignature().ports.outputs;
  outputs["y"] = {.class_axis = {{-1}}, .class_count = {{1}}};
  outputs["h"] = {};
  const onnx::GraphProto written = Write(graph).graph();
  const auto dim = [](const onnx::ValueInfoProto& value, int axis) {
    return value.type().tensor_type().shape().dim(axis);
  };
  EXPECT_EQ(dim(written.output(0), 0).dim_param(), "n");
  EXPECT_EQ(dim(written.output(0), 1).dim_value(), 1);
  EXPECT_FALSE(dim(written.output(1), 0).has_dim_value());  // Nothing says which has classes.
  EXPECT_FALSE(dim(written.output(1), 1).has_dim_value());
  EXPECT_EQ(dim(written.input(1), 0).dim_value(), 1);
  EXPECT_EQ(written.value_info_size(), 0);
}

TEST_F(OnnxWriter, GivesMergedWeightsTheirOwnValues) {
  model_.set_producer_name("pytorch");
  AddNode(model_, "Identity", {"b"}, {"c"}).set_name("Identity_0");
  auto& nodes = *model_.mutable_graph()->mutable_node();
  std::rotate(nodes.pointer_begin(), nodes.pointer_end() - 1, nodes.pointer_end());
  Graph graph = Load();
  Set(graph, "c", {3}, {1, 2, 3});
  const Graph again = ValueOrFail(Read(Write(graph)));
  EXPECT_THAT(ValuesOf(again, "b"), ElementsAre(7, 8, 9));
  EXPECT_THAT(ValuesOf(again, "c"), ElementsAre(1, 2, 3));
}

TEST_F(OnnxWriter, PutsALinearModelsCoefficientsBackInItsAttributes) {
  onnx::NodeProto& node = AddNode(model_, "LinearRegressor", {"x"}, {"z"}, "ai.onnx.ml");
  AddAttribute(node, "coefficients", onnx::AttributeProto::FLOATS).mutable_floats()->Resize(2, 1);
  AddOutput(model_, "z");
  Graph graph = Load();
  EXPECT_EQ(LeafNamed(graph, "z.coefficients").kind, LeafKind::kParameter);
  Set(graph, "z.coefficients", {2}, {4, 5});
  EXPECT_THAT(Write(graph).graph().node(2).attribute(0).floats(), ElementsAre(4, 5));
}

TEST_F(OnnxWriter, RefusesToLoseAParameter) {
  Graph graph = Load();
  graph.AppendLeaf(LeafKind::kParameter, "extra", Tensor::Scalar(kFloat32, 1));
  ExpectRefusal(WriteOnnxWeights(graph, folder_.Path("out.onnx")), {"\"extra\" has no place"});
  EXPECT_FALSE(std::filesystem::exists(folder_.Path("out.onnx")));
}

}  // namespace
}  // namespace flatgrad
