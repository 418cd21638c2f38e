// Adapters on ONNX models: their modules' names, and how they go back into the file.
#include "io/models/beside/adapter_files.h"
#include "io/models/onnx/writing/writer.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/adapters/attach.h"
#include "runtime/transform/adapters/merge.h"
#include "runtime/transform/adapters/peft_weights.h"
#include "tests/io/models/onnx/rules/one_node.h"

namespace flatgrad::runtime {
namespace {

class OnnxLora : public ::testing::Test {
 protected:
  OnnxLora() {
    onnx::OperatorSetIdProto& microsoft = *model_.add_opset_import();
    microsoft.set_domain("com.microsoft");
    microsoft.set_version(1);
    AddInput(model_, "x", {1, 1, 2});
    AddOutput(model_, "y", {1, 1, -1});
  }

  // For x = [1, 2], it adds 10 times `b` to the module's outputs.
  Graph Adapted(const std::string& module, const std::vector<double>& b) const {
    const std::string name = PeftAdapter::kPrefix + module;
    const char* config = R"({"peft_type": "LORA", "lora_alpha": 2, "alpha_pattern": {"fc": 1}})";
    testing::KeepSeed("adapter", config);
    const PeftAdapter adapter = ParsePeftAdapter(
        {{name + PeftAdapter::kA, TensorOf({1, 2}, {3, 1})},
         {name + PeftAdapter::kB, Tensor::FromDoubles({kFloat32, {std::ssize(b), 1}}, b)}},
        config);
    Graph graph = OrRefuse(Read(model_));
    Warnings warnings;
    LoadPeftAdapter(graph, adapter, {}, evaluator_, warnings);
    return graph;
  }

  std::vector<double> Result(const Graph& graph) const {
    return evaluator_.Prepare(graph, {graph.Find("y")})(fed_)[0].ToDoubles();
  }

  Graph WrittenBack(Graph graph) const {
    std::vector<SideUpdate> beside;
    MergeAdapter(graph, evaluator_, &beside);
    const std::string path = ::testing::TempDir() + absl::StrCat("adapted", getpid(), ".onnx");
    OrRefuse(WriteOnnxWeights(graph, path, {}, beside));
    graph = OrRefuse(LoadGraph(path));
    unlink(path.c_str());
    return graph;
  }

  onnx::ModelProto model_ = NewModel();
  NamedTensors fed_ = {{"x", TensorOf({1, 1, 2}, {1, 2})}};
  const SessionEvaluator evaluator_;
};

TEST_F(OnnxLora, APackedProductIsThreeModules) {
  const std::string weights = "model.layers.0.attn.qkv_proj.MatMul.weight";
  AddFloats(model_, weights, {2, 4}, {1, 2, 3, 4, 0, 0, 0, 0});
  AddTensor(model_, "last", {1}, TensorProto::INT32).add_int32_data(0);
  AddTensor(model_, "total", {}, TensorProto::INT32).add_int32_data(1);
  AddNode(model_, "MatMul", {"x", weights}, {"y"}).set_name("/model/layers.0/attn/qkv_proj/MatMul");
  onnx::NodeProto& attention =
      AddNode(model_, "GroupQueryAttention", {"y", "", "", "", "", "last", "total"}, {"z"},
              "com.microsoft");
  SetInt(attention, "num_heads", 2);
  SetInt(attention, "kv_num_heads", 1);
  EXPECT_THAT(Result(Adapted("model.layers.0.self_attn.q_proj", {1, 2})),
              ElementsAre(11, 22, 3, 4));
  const Graph graph = Adapted("model.layers.0.self_attn.k_proj", {1});
  EXPECT_THAT(Result(graph), ElementsAre(1, 2, 13, 4));
  EXPECT_THAT(ValuesOf(WrittenBack(graph), weights), ElementsAre(1, 2, 9, 4, 0, 0, 2, 0));
}

TEST_F(OnnxLora, TheBuildersTensorsAreReplacedAndSavedInTheModulesTerms) {
  const std::string norm = "model.layers.1.final_norm_layernorm.weight";
  AddFloats(model_, norm, {2}, {1, 1});
  AddFloats(model_, "fc.MatMul.weight", {2, 2}, {1, 0, 0, 1});
  AddFloats(model_, "lm_head.MatMul.weight", {2, 3}, {0, 0, 0, 0, 0, 0});
  AddNode(model_, "MatMul", {"x", "fc.MatMul.weight"}, {"a"}).set_name("/fc/MatMul");
  AddNode(model_, "Mul", {"a", norm}, {"b"});
  AddNode(model_, "MatMul", {"b", "lm_head.MatMul.weight"}, {"y"}).set_name("/lm_head/MatMul");
  const std::string start = PeftAdapter::kPrefix;
  const NamedTensors arrays = {{start + "fc" + PeftAdapter::kA, TensorOf({1, 2}, {1, 1})},
                               {start + "fc" + PeftAdapter::kB, TensorOf({2, 1}, {0, 0})},
                               {start + "model.norm.weight", TensorOf({2}, {2, 4})},
                               {start + "lm_head.weight", TensorOf({3, 2}, {1, 0, 0, 1, 1, 1})}};
  // Gemma's norm multiplies by 1 + weight.
  for (const auto& [type, first, second] : {std::tuple("llama", 2, 8), {"gemma2", 3, 10}}) {
    Graph graph = OrRefuse(Read(model_));
    graph.metadata[kModelType] = type;
    Warnings warnings;
    LoadPeftAdapter(graph, ParsePeftAdapter(arrays, "{}"), {}, evaluator_, warnings);
    EXPECT_THAT(Result(graph), ElementsAre(first, second, first + second));
    const NamedTensors saved = PeftAdapterOf(graph).arrays;
    for (const auto& [name, array] : arrays) EXPECT_TRUE(saved.at(name).Identical(array)) << name;
  }
}

TEST_F(OnnxLora, QuantisedWeightsKeepTheirBitsAndGetTheUpdateBesideThem) {
  AddTensor(model_, "w_Q4", {2, 1, 8}, TensorProto::UINT8).set_raw_data(std::string(16, '\xA9'));
  AddFloats(model_, "scales", {2}, {1, 2});
  AddFloats(model_, "bias", {2}, {100, 200});
  onnx::NodeProto& node = AddNode(model_, "MatMulNBits", {"x", "w_Q4", "scales", "", "", "bias"},
                                  {"y"}, "com.microsoft");
  node.set_name("/layers/layers.0/dense/MatMul_Q4");
  for (const auto& [name, size] : {std::pair("K", 2), {"N", 2}, {"block_size", 16}})
    SetInt(node, name, size);
  Graph graph = Adapted("layers.0.dense", {1, 2});
  EXPECT_THAT(Result(graph), ElementsAre(115, 230));
  Graph written = WrittenBack(graph);
  EXPECT_THAT(Result(written), ElementsAre(115, 230));
  EXPECT_TRUE(LeafNamed(written, "w_Q4").data.Identical(LeafNamed(graph, "w_Q4").data));
  ExpectRefusal(Guarded([&] { MergeAdapter(graph, evaluator_); }), {"quantised", "--merge"});
  AttachNewAdapter(written, {.rank = 1}, 0, evaluator_);  // The old update is no layer.
  EXPECT_EQ(PeftAdapterOf(written).modules.size(), 1);
}

TEST_F(OnnxLora, BothSidesOfABranchShareAModule) {
  AddFloats(model_, "proj.weight", {2, 1}, {1, 1});
  Declare(*model_.mutable_graph()->add_input(), "has_past", {1}, TensorProto::BOOL);
  onnx::NodeProto& branch = AddNode(model_, "If", {"has_past"}, {"y"});
  for (const std::string side : {"then_branch", "else_branch"}) {
    onnx::GraphProto& body = *AddAttribute(branch, side, onnx::AttributeProto::GRAPH).mutable_g();
    Fill(*body.add_node(), "MatMul", {"x", "proj.weight"}, {side + "_product"});
    Fill(*body.add_node(), side[0] == 't' ? "Identity" : "Neg", {side + "_product"}, {side});
    body.add_output()->set_name(side);
  }
  const Graph graph = Adapted("proj", {1});
  for (const Graph& each : {graph, WrittenBack(graph)}) {
    for (const int64_t has_past : {0, 1}) {
      fed_["has_past"] = Tensor::FromInts({kBool, {1}}, {has_past});
      EXPECT_THAT(Result(each), ElementsAre(has_past == 1 ? 13 : -13));
    }
  }
}

}  // namespace
}  // namespace flatgrad::runtime
