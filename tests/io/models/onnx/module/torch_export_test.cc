#include <cmath>

#include "tests/io/models/onnx/module/exports.h"

namespace flatgrad {
namespace {

using ::testing::DoubleNear;
using ::testing::Pointwise;
using ::testing::UnorderedElementsAre;

class TorchExport : public Exported {
 protected:
  static std::string Placeholder(const std::string& name) {
    return "p_" + absl::StrReplaceAll(name, {{".", "_"}});
  }

  void List(const Names& parameters, const Names& buffers = {}) {
    std::string text = "x: USER_INPUT\n";
    for (const std::string& name : parameters) {
      absl::StrAppend(&text, Placeholder(name), ": PARAMETER target='", name, "'\n");
    }
    for (const std::string& name : buffers) {
      absl::StrAppend(&text, Placeholder(name), ": BUFFER target='", name, "' persistent=True\n");
    }
    AddProperty(*model_.mutable_graph(), 16, "pkg.torch.export.ExportedProgram.graph_signature",
                text);
  }

  void Folded(const std::string& name, const Shape& shape, const std::vector<float>& values,
              const std::string& sources) {
    AddFloats(model_, name, shape, values);
    onnx::ValueInfoProto& info = *model_.mutable_graph()->add_value_info();
    Declare(info, name, shape);
    AddProperty(info, 4, "pkg.onnxscript.optimizer.folded_from", sources);
  }

  // A node of the call "NAME = TARGET(ARGUMENTS)" in `scope`.
  onnx::NodeProto& Call(const std::string& scope, const std::string& name,
                        const std::string& target, const std::string& arguments,
                        const std::string& op, const Names& inputs, const std::string& output) {
    onnx::NodeProto& node = Add("node_" + output, op, inputs, output);
    AddProperty(node, 9, "pkg.torch.onnx.fx_node",
                absl::StrCat("%", name, " : [num_users=1] = call_function[target=torch.ops.aten.",
                             target, ".default](args = (", arguments, "), kwargs = {})"));
    AddProperty(node, 9, "pkg.torch.onnx.name_scopes",
                absl::StrCat("['', '", scope, "', '", name, "']"));
    return node;
  }
};

TEST_F(TorchExport, TrainsOnlyWhatCameFromTheModulesParameters) {
  Input({1, 2}, {1, 2});
  List({"fc.weight", "heat"}, {"mean"});
  Folded("val_1", {2}, {3, 4}, "['fc.weight']");
  Folded("cos", {2}, {3, 4}, "['arange', 'mean']");
  AddFloats(model_, "mean", {2}, {3, 4});
  AddFloats(model_, "heat", {}, {3});
  Add("sum", "Sum", {"x", "val_1", "cos", "mean", "heat"}, "y");
  const Graph graph = Load();
  EXPECT_THAT(Parameters(graph), ElementsAre("val_1", "heat"));
  EXPECT_EQ(graph.signature().tensors.Find("mean")->role, Role::kFrozen);
  EXPECT_EQ(graph.signature().tensors.Find("heat")->basis.authority, Authority::kFile);
}

TEST_F(TorchExport, TrainsNothingOfAModuleWithNoParameters) {
  Input({2}, {1, 2});
  List({});
  AddFloats(model_, "tensor", {2}, {3, 4});
  Call("", "mul", "mul", "%x, %tensor", "Mul", {"x", "tensor"}, "y");
  EXPECT_THAT(Parameters(Load()), ElementsAre());
}

TEST_F(TorchExport, GivesBackABiasOfZeros) {
  Input({1, 2}, {1, 2});
  List({"fc.weight", "fc.bias"});
  AddFloats(model_, "fc.weight", {3, 2}, {1, 2, 3, 4, 5, 6});
  SetInt(Call("fc", "linear", "linear", "%x, %p_fc_weight, %p_fc_bias", "Gemm", {"x", "fc.weight"},
              "y"),
         "transB", 1);
  Graph graph = Load();
  EXPECT_THAT(Gradient(graph, "fc.bias"), ElementsAre(1, 1, 1));
  ASSERT_TRUE(Give(graph, {{"fc.bias", Matrix({3}, {10, 20, 30})}}).ok());
  EXPECT_THAT(Y(WrittenAndRead(graph)), ElementsAre(15, 31, 47));
}

TEST_F(TorchExport, SplitsLayersThatWereStoredOnceButNotOneThatIsCalledTwice) {
  Input({1, 1, 2}, {1, 2});
  List({"a.weight", "b.weight"});
  Folded("val_0", {2, 2}, {1, 2, 3, 4}, "['a.weight']");
  Call("a", "linear", "linear", "%x, %p_a_weight", "MatMul", {"x", "val_0"}, "linear");
  Call("b", "linear_1", "linear", "%linear, %p_b_weight", "MatMul", {"linear", "val_0"},
       "linear_1");
  Call("a", "linear_2", "linear", "%linear_1, %p_a_weight", "MatMul", {"linear_1", "val_0"}, "y");
  Graph graph = WrittenAndRead(Load());
  EXPECT_EQ(Parameters(graph).size(), 2);
  EXPECT_THAT(runtime::ModuleWeightsOf(graph).at("b.weight").ToDoubles(), ElementsAre(1, 3, 2, 4));
  // [1, 2] becomes [7, 10], then [10, 0], then [10, 20].
  ASSERT_TRUE(Give(graph, {{"b.weight", Matrix({2, 2}, {0, 1, 0, 0})}}).ok());
  EXPECT_THAT(Y(graph), ElementsAre(10, 20));
}

TEST_F(TorchExport, JoinsATiedWeightWithItsTranspose) {
  Input({1, 1, 2}, {1, 0});
  List({"in.weight", "out.weight"});
  AddFloats(model_, "out.weight", {2, 2}, {1, 2, 3, 4});
  Folded("val_0", {2, 2}, {1, 3, 2, 4}, "['out.weight']");
  Call("in", "matmul", "matmul", "%x, %p_out_weight", "MatMul", {"x", "out.weight"}, "matmul");
  Call("out", "linear", "linear", "%matmul, %p_out_weight", "MatMul", {"matmul", "val_0"}, "y");
  Graph graph = Load();
  EXPECT_THAT(Parameters(graph), ElementsAre("out.weight"));
  // The sum is w00 (w00 + w10) + w01 (w01 + w11).
  EXPECT_THAT(Gradient(graph, "out.weight"), ElementsAre(5, 8, 1, 2));
  EXPECT_THAT(SavedNames(graph), ElementsAre("in.weight", "out.weight"));
  ExpectRefusal(Give(graph, {{"in.weight", Matrix({2, 2}, {1, 1, 1, 1})},
                             {"out.weight", Matrix({2, 2}, {1, 1, 1, 2})}}),
                {"one tensor"});
}

TEST_F(TorchExport, KeepsANormsOwnConstantsApartFromAnEqualParameter) {
  Input({1, 2}, {1, 3});
  List({"a.weight"});
  AddFloats(model_, "a.weight", {2}, {1, 1});
  Call("a", "layer_norm", "layer_norm", "%x, [2], %p_a_weight", "LayerNormalization",
       {"x", "a.weight"}, "layer_norm");
  Call("b", "layer_norm_1", "layer_norm", "%layer_norm, [2]", "LayerNormalization",
       {"layer_norm", "a.weight"}, "y");
  Graph graph = Load();
  EXPECT_THAT(Parameters(graph), ElementsAre("a.weight"));
  ASSERT_TRUE(Give(graph, {{"a.weight", Matrix({2}, {5, 5})}}).ok());
  EXPECT_THAT(Y(graph), Pointwise(DoubleNear(1e-4), Values{-1, 1}));
}

TEST_F(TorchExport, RepeatsTheNodesOfAnEqualModuleOnTheSameInput) {
  Input({1, 2}, {1, 2});
  List({"a.weight", "b.weight"});
  AddFloats(model_, "a.weight", {2, 1}, {3, 4});
  Call("a", "linear", "linear", "%x, %p_a_weight", "Gemm", {"x", "a.weight"}, "linear");
  Call("", "sub", "sub", "%linear, %linear_1", "Sub", {"linear", "linear"}, "y");
  const Graph graph = Load();
  EXPECT_THAT(Gradient(graph, "a.weight"), ElementsAre(1, 2));
  EXPECT_THAT(Gradient(graph, "b.weight"), ElementsAre(-1, -2));
}

TEST_F(TorchExport, UnfoldsATokenThatWasRepeatedAndATemperature) {
  Input({3, 2}, {1, 2, 3, 4, 5, 6});
  List({"token", "heat"});
  Folded("expand", {3, 2}, {7, 8, 7, 8, 7, 8}, "['token', 'val_1']");
  Folded("exp", {}, {2}, "['heat']");
  Call("", "mul", "mul", "%x, %expand", "Mul", {"x", "expand"}, "mul");
  Call("", "mul_1", "mul", "%mul, %exp", "Mul", {"mul", "exp"}, "y");
  const Graph graph = Load();
  EXPECT_THAT(Parameters(graph), UnorderedElementsAre("token", "heat"));
  EXPECT_THAT(Gradient(graph, "token"), Pointwise(DoubleNear(1e-4), Values{18, 24}));
  EXPECT_NEAR(ValuesOf(graph, "heat")[0], std::log(2), 1e-7);
}

TEST_F(TorchExport, FoldsABatchNormOfTheModuleAsTheExporterDid) {
  Input({1, 1}, {3});
  List({"fc.weight", "fc.bias", "bn.weight", "bn.bias"},
       {"bn.running_mean", "bn.running_var", "bn.num_batches_tracked"});
  AddFloats(model_, "fc.weight", {2, 1}, {1, 2});
  AddFloats(model_, "fc.bias", {2}, {3, 4});
  SetInt(Call("bn", "norm", "_native_batch_norm_legit_no_training",
              "%linear, %p_bn_weight, %p_bn_bias, %p_bn_running_mean, %p_bn_running_var, 0.1, 0.25",
              "Gemm", {"x", "fc.weight", "fc.bias"}, "y"),
         "transB", 1);
  NamedTensors module = {{"fc.weight", Matrix({2, 1}, {2, 4})},
                         {"fc.bias", Matrix({2}, {1, 2})},
                         {"bn.weight", Matrix({2}, {4, 3})},
                         {"bn.bias", Matrix({2}, {10, 20})},
                         {"bn.running_mean", Matrix({2}, {5, 2})},
                         {"bn.running_var", Matrix({2}, {3.75, 8.75})},
                         {"bn.num_batches_tracked", Tensor::Scalar(kInt64, 7)}};
  Graph graph = Load();
  ASSERT_EQ(Give(graph, module), absl::OkStatus());
  EXPECT_THAT(Y(graph), ElementsAre((7 - 5) / 2 * 4 + 10, (14 - 2) / 3 * 3 + 20));
  Graph other = Load();
  ASSERT_EQ(Give(other, runtime::ModuleWeightsOf(graph)), absl::OkStatus());
  EXPECT_EQ(Y(other), Y(graph));
  module.erase("bn.running_var");
  ExpectRefusal(Give(other, module), {"folded", "bn.running_var"});
}

TEST_F(TorchExport, RefusesWeightsThatItCannotPlaceAndKeepsTheOld) {
  Input({1, 2}, {1, 2});
  List({"table", "bias", "unused"});
  Folded("slice_1", {1, 2}, {3, 4}, "['table', 'val_1']");
  AddFloats(model_, "bias", {2}, {5, 6});
  Call("", "add", "add", "%x, %slice_1", "Add", {"x", "slice_1"}, "add");
  Call("", "add_1", "add", "%add, %p_bias", "Add", {"add", "bias"}, "y");
  Graph graph = Load();
  const Tensor zeros = Matrix({2}, {0, 0});
  ExpectRefusal(Give(graph, {{"bias", zeros}, {"table", Matrix({2, 2}, {1, 2, 3, 4})}}),
                {"folded \"table\"", "slice_1"});
  ExpectRefusal(Give(graph, {{"bias", zeros}, {"other", zeros}}), {"\"other\"", "another model"});
  EXPECT_THAT(Y(graph), ElementsAre(9, 12));
  ASSERT_TRUE(Give(graph, {{"bias", zeros}, {"unused", zeros}}).ok());
  EXPECT_THAT(Y(graph), ElementsAre(4, 6));
}

}  // namespace
}  // namespace flatgrad
