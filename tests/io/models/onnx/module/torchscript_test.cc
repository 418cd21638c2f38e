#include "base/joined.h"
#include "io/models/fg/fg.h"
#include "tests/io/models/onnx/module/exports.h"

namespace flatgrad {
namespace {

using ::testing::UnorderedElementsAre;
using TorchScript = Exported;

TEST_F(TorchScript, NamesTransposedWeightsByTheirBiasOrElseTheirScope) {
  Input({1, 1, 2}, {1, 2});
  AddFloats(model_, "onnx::MatMul_7", {2, 2}, {1, 2, 3, 4});
  AddFloats(model_, "body.net.0.fc.bias", {2}, {5, 6});
  AddFloats(model_, "onnx::MatMul_8", {2, 1}, {7, 8});
  Add("/net/net.0/fc/MatMul", "MatMul", {"x", "onnx::MatMul_7"}, "a");
  Add("/net/net.0/fc/Add", "Add", {"body.net.0.fc.bias", "a"}, "b");
  Add("/net/net.1/MatMul", "MatMul", {"b", "onnx::MatMul_8"}, "y");
  std::string saved;
  WriteFg(Load(), [&](absl::string_view piece) { absl::StrAppend(&saved, piece); });
  Graph graph = ReadFg(SharedBytes::Own(saved));
  EXPECT_THAT(SavedNames(graph),
              ElementsAre("body.net.0.fc.bias", "body.net.0.fc.weight", "body.net.1.weight"));
  EXPECT_EQ(runtime::ModuleWeightsOf(graph).at("body.net.1.weight").shape(), (Shape{1, 2}));
  ASSERT_TRUE(Give(graph, {{"body.net.0.fc.weight", Matrix({2, 2}, {0, 1, 0, 0})}}).ok());
  EXPECT_THAT(Y(graph), ElementsAre((2 + 5) * 7 + 6 * 8));
  // The file's own names and layouts serve too.
  ASSERT_TRUE(Give(graph, {{"onnx::MatMul_8", Matrix({2, 1}, {1, 0})}}).ok());
  EXPECT_THAT(Y(graph), ElementsAre(7));
}

TEST_F(TorchScript, TellsALayerThatIsCalledAgainFromACopyOfIt) {
  Input({1, 1, 1}, {1});
  AddFloats(model_, "onnx::MatMul_1", {1, 1}, {2});
  Add("Identity_0", "Identity", {"onnx::MatMul_1"}, "onnx::MatMul_2");
  Add("Identity_1", "Identity", {"onnx::MatMul_1"}, "onnx::MatMul_3");
  Add("/a/MatMul", "MatMul", {"x", "onnx::MatMul_1"}, "a");
  Add("/a_1/MatMul", "MatMul", {"a", "onnx::MatMul_2"}, "b");
  Add("/b/MatMul", "MatMul", {"b", "onnx::MatMul_3"}, "y");
  const Graph graph = WrittenAndRead(Load());
  EXPECT_THAT(SavedNames(graph), ElementsAre("a.weight", "b.weight"));
  EXPECT_THAT(Gradient(graph, "onnx::MatMul_1"), ElementsAre(8));  // Of a * a * b.
  EXPECT_THAT(Gradient(graph, "onnx::MatMul_3"), ElementsAre(4));
}

TEST_F(TorchScript, JoinsAWeightWithItsTransposeOnlyIfEveryElementAgrees) {
  Input({1, 1, 2}, {1, 0});
  AddFloats(model_, "in.weight", {2, 3}, {1, 2, 3, 4, 5, 6});
  AddFloats(model_, "onnx::MatMul_4", {3, 2}, {1, 4, 2, 5, 3, 6});
  Add("/in/MatMul", "MatMul", {"x", "in.weight"}, "a");
  Add("/out/MatMul", "MatMul", {"a", "onnx::MatMul_4"}, "y");
  EXPECT_THAT(Parameters(Load()), ElementsAre("in.weight"));
  EXPECT_THAT(SavedNames(Load()), ElementsAre("in.weight", "out.weight"));
  EXPECT_THAT(Y(Load()), ElementsAre(14, 32));
  model_.mutable_graph()->mutable_initializer(1)->set_raw_data(BytesOfFloats({1, 4, 2, 0, 3, 6}));
  EXPECT_EQ(Parameters(Load()).size(), 2);
}

TEST_F(TorchScript, PutsAnLstmsGatesInPytorchsOrder) {
  Input({1, 1, 1}, {1});
  AddFloats(model_, "onnx::LSTM_1", {1, 4, 1}, {1, 2, 3, 4});  // Input, output, forget, cell.
  AddFloats(model_, "onnx::LSTM_2", {1, 4, 1}, {5, 6, 7, 8});
  AddFloats(model_, "onnx::LSTM_3", {1, 8}, {11, 12, 13, 14, 21, 22, 23, 24});
  AddFloats(model_, "onnx::LSTM_4", {1, 1, 1}, {0});
  SetInt(Add("/rnn/LSTM", "LSTM",
             {"x", "onnx::LSTM_1", "onnx::LSTM_2", "onnx::LSTM_3", "", "onnx::LSTM_4"}, "y"),
         "hidden_size", 1);
  Graph graph = Load();
  const NamedTensors module = runtime::ModuleWeightsOf(graph);
  EXPECT_EQ(module.size(), 4);
  EXPECT_TRUE(module.at("rnn.weight_ih_l0").Identical(Matrix({4, 1}, {1, 3, 4, 2})));
  EXPECT_TRUE(module.at("rnn.bias_hh_l0").Identical(Matrix({4}, {21, 23, 24, 22})));
  ASSERT_TRUE(Give(graph, {{"rnn.bias_ih_l0", Matrix({4}, {1, 2, 3, 4})}}).ok());
  EXPECT_THAT(ValuesOf(graph, "onnx::LSTM_3"), ElementsAre(1, 4, 2, 3, 21, 22, 23, 24));
}

TEST_F(TorchScript, JoinsThePartsOfAnAttentionsProjection) {
  Input({1, 1}, {1});
  AddFloats(model_, "onnx::MatMul_1", {1, 1}, {1});
  AddFloats(model_, "onnx::MatMul_2", {1, 2}, {2, 3});
  AddFloats(model_, "att.out_proj.weight", {1, 1}, {4});
  Add("/att/MatMul", "MatMul", {"x", "onnx::MatMul_1"}, "q");
  Add("/att/MatMul_1", "MatMul", {"x", "onnx::MatMul_2"}, "kv");
  Add("/att/Gemm", "Gemm", {"q", "att.out_proj.weight"}, "out");
  Add("/Add", "Add", {"out", "kv"}, "y");
  EXPECT_TRUE(runtime::ModuleWeightsOf(Load())
                  .at("att.in_proj_weight")
                  .Identical(Matrix({3, 1}, {1, 2, 3})));
}

TEST_F(TorchScript, RefusesToMixAModulesWeightsWithFoldedOnes) {
  Input({1, 1, 1}, {1});
  AddFloats(model_, "onnx::Conv_1", {1, 1, 1}, {2});
  AddFloats(model_, "gain", {1}, {3});
  Add("/conv/Conv", "Conv", {"x", "onnx::Conv_1"}, "a");
  Add("/Mul", "Mul", {"a", "gain"}, "y");
  Graph graph = Load();
  ExpectRefusal(Give(graph, {{"gain", Matrix({1}, {5})}, {"conv.weight", Matrix({1, 1, 1}, {7})}}),
                {"conv.weight", "onnx::Conv_1", "no weight is replaced"});
  EXPECT_THAT(Y(graph), ElementsAre(6));
}

TEST_F(TorchScript, TellsBuffersFromParametersByTheirNames) {
  Input({1, 2}, {1, 2});
  const Names names = {"log_std", "mask_token", "pixel_mean", "norm.running_var"};
  for (const std::string& name : names) AddFloats(model_, name, {2}, {3, 4});
  Add("/Sum", "Sum", Joined(names, {"x"}), "y");
  EXPECT_THAT(Parameters(Load()), ElementsAre("log_std", "mask_token"));
}

TEST_F(TorchScript, SplitsTheBiasesThatASimplifierStoredOnce) {
  Input({1, 2}, {1, 2});
  AddFloats(model_, "a.weight", {2, 2}, {1, 2, 3, 4});
  AddFloats(model_, "b.weight", {2, 2}, {5, 6, 7, 8});
  AddFloats(model_, "a.bias", {2}, {0, 0});
  Add("/a/Gemm", "Gemm", {"x", "a.weight", "a.bias"}, "a");
  Add("/b/Gemm", "Gemm", {"a", "b.weight", "a.bias"}, "y");
  const Graph graph = Load();
  EXPECT_THAT(Gradient(graph, "a.bias"), ElementsAre(11, 15));
  EXPECT_THAT(Gradient(graph, "b.bias"), ElementsAre(1, 1));
}

TEST_F(TorchScript, ListsNewTensorsAsInputsWhereTheIrVersionAsks) {
  model_.set_ir_version(3);
  Input({2}, {1, 2});
  AddFloats(model_, "a", {2}, {3, 4});
  AddInput(model_, "a", {2});
  Add("Identity_0", "Identity", {"a"}, "b");
  Add("/Sum", "Sum", {"x", "a", "b"}, "y");
  const ScratchFolder folder;
  ASSERT_TRUE(WriteOnnxWeights(Load(), folder.Path("out.onnx")).ok());
  onnx::ModelProto written;
  ASSERT_TRUE(written.ParseFromString(ContentsOf(folder.Path("out.onnx"))));
  EXPECT_EQ(written.graph().input(2).name(), "b");
}

class OtherExporters : public Exported {
 protected:
  OtherExporters() { model_.set_producer_name("other"); }

  void AddConstant(const std::string& name, const Shape& shape, const std::vector<float>& values) {
    TensorProto& tensor =
        *AddAttribute(Add("", "Constant", {}, name), "value", onnx::AttributeProto::TENSOR)
             .mutable_t();
    tensor.set_data_type(TensorProto::FLOAT);
    tensor.mutable_dims()->Add(shape.begin(), shape.end());
    tensor.set_raw_data(BytesOfFloats(values));
  }
};

TEST_F(OtherExporters, HaveTheirInputsScalingFrozenWhereALayerFollows) {
  Input({1, 2}, {1, 2});
  AddFloats(model_, "c0", {1, 2}, {3, 4});
  AddFloats(model_, "c1", {1, 2}, {5, 6});
  AddFloats(model_, "w", {2, 2}, {1, 2, 3, 4});
  Add("", "Sub", {"x", "c0"}, "a");
  Add("", "Mul", {"a", "c1"}, "b");
  onnx::NodeProto& layer = Add("", "MatMul", {"b", "w"}, "y");
  EXPECT_THAT(Parameters(Load()), ElementsAre("w"));
  layer.set_op_type("Max");
  EXPECT_THAT(Parameters(Load()), ElementsAre("c0", "c1", "w"));
}

TEST_F(OtherExporters, TrainTheWeightsInConstantNodesAndGetThemBack) {
  Input({1, 2}, {1, 2});
  AddConstant("w", {2, 2}, {1, 2, 3, 4});
  AddConstant("b", {2}, {5, 6});
  AddConstant("half", {}, {0.5});
  Add("", "MatMul", {"x", "w"}, "a");
  Add("", "Add", {"a", "b"}, "s");
  Add("", "Mul", {"s", "half"}, "y");
  Graph graph = Load();
  EXPECT_THAT(Parameters(graph), UnorderedElementsAre("w", "b"));
  ASSERT_TRUE(Give(graph, {{"b", Matrix({2}, {1, 2})}}).ok());
  runtime::KeepTrainable(graph, {"half"});
  const Graph again = WrittenAndRead(graph);
  EXPECT_THAT(Y(again), ElementsAre(4, 6));
  EXPECT_THAT(Parameters(again), UnorderedElementsAre("w", "b", "half"));
  EXPECT_EQ(again.signature().tensors.Find("half")->basis.authority, Authority::kUser);
}

TEST_F(OtherExporters, GetBackTheWeightsInsideABranch) {
  Input({1, 1}, {3});
  AddTensor(model_, "go", {}, TensorProto::BOOL).add_int32_data(1);
  onnx::NodeProto& branch = Add("", "If", {"go"}, "y");
  for (const char* name : {"else_branch", "then_branch"}) {
    onnx::ModelProto body = NewModel();
    AddFloats(body, "w", {1, 1}, {2});
    AddNode(body, "MatMul", {"x", "w"}, {"z"});
    AddOutput(body, "z");
    *AddAttribute(branch, name, onnx::AttributeProto::GRAPH).mutable_g() = body.graph();
  }
  Graph graph = Load();
  for (const std::string& name : Parameters(graph)) {
    const bool is_taken = Gradient(graph, name)[0] != 0;
    ASSERT_TRUE(Give(graph, {{name, Matrix({1, 1}, {is_taken ? 5.0 : 7.0})}}).ok());
  }
  EXPECT_THAT(Y(WrittenAndRead(graph)), ElementsAre(15));
}

TEST_F(OtherExporters, TrainALoopsFirstStateOnlyIfItWasLearnt) {
  Input({2, 2}, {1, 2, 3, 4});
  AddFloats(model_, "start", {2}, {0, 0});
  onnx::ModelProto body = NewModel();
  AddInput(body, "state", {2});
  AddInput(body, "row", {2});
  AddNode(body, "Add", {"state", "row"}, {"next"});
  AddOutput(body, "next");
  onnx::NodeProto& scan = Add("", "Scan", {"start", "x"}, "y");
  SetInt(scan, "num_scan_inputs", 1);
  *AddAttribute(scan, "body", onnx::AttributeProto::GRAPH).mutable_g() = body.graph();
  EXPECT_THAT(Parameters(Load()), ElementsAre());
  model_.mutable_graph()->mutable_initializer(0)->set_raw_data(BytesOfFloats({0.5, 2}));
  EXPECT_THAT(Parameters(Load()), ElementsAre("start"));
}

TEST_F(OtherExporters, TrainTheOneBiasThatAKerasLstmHas) {
  model_.set_producer_name("tf2onnx");
  Input({1, 1, 1}, {1});
  AddFloats(model_, "w", {1, 4, 1}, {1, 2, 3, 4});
  AddFloats(model_, "b", {1, 8}, {1, 2, 3, 4, 0, 0, 0, 0});
  SetInt(Add("", "LSTM", {"x", "w", "w", "b"}, "y"), "hidden_size", 1);
  const Graph graph = WrittenAndRead(Load());
  EXPECT_THAT(Parameters(graph), ElementsAre("w", "b.bias"));
  EXPECT_THAT(ValuesOf(graph, "b.bias"), ElementsAre(1, 2, 3, 4));
}

TEST(OldSignatures, KeepTheNamesThatGlobsMatch) {
  const Graph graph =
      ReadFgJson(R"({"parameters": [{"name": "w", "dtype": "float32", "shape": [], "values": [1]},
      {"name": "v", "dtype": "float32", "shape": [], "values": [1]}], "metadata": {"module_name.w": "fc.weight"}})");
  EXPECT_THAT(NamesOf(graph, runtime::ChooseTrainable(graph, {"fc.*"}, {})), ElementsAre("w"));
}

}  // namespace
}  // namespace flatgrad
