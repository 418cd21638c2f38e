#include "io/models/onnx/reader.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "absl/strings/str_join.h"
#include "graph/metadata.h"
#include "io/models/onnx/rules/rules.h"
#include "ops/language/registry.h"
#include "tests/io/models/onnx/models.h"

namespace flatgrad {
namespace {

namespace fs = std::filesystem;
using onnx::AttributeProto;
using ::testing::UnorderedElementsAre;

// A line for each node: "name: outputs = op(inputs) attributes".
Names Listing(const onnx::ModelProto& model) {
  const Graph graph = ValueOrFail(Read(model));
  Names lines;
  for (const Node& node : graph.nodes) {
    lines.push_back(absl::StrCat(node.name, ": ", absl::StrJoin(NamesOf(graph, node.outputs), ","),
                                 " = ", node.op, "(",
                                 absl::StrJoin(NamesOf(graph, node.inputs), ","), ")",
                                 node.attrs.empty() ? "" : " ", node.attrs.ToString()));
  }
  return lines;
}

onnx::ModelProto ModelWithX(int opset = 21) {
  onnx::ModelProto model = NewModel(opset);
  AddInput(model, "x", {-1, 2});
  return model;
}

Names ParametersOf(const onnx::ModelProto& model) {
  const Graph graph = ValueOrFail(Read(model));
  return NamesOf(graph, graph.LeavesOf(LeafKind::kParameter));
}

std::vector<float> Counting(int count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 2.0F);
  return values;
}

TEST(OnnxNodes, KeepTheirNamesAndFreeDimensions) {
  onnx::ModelProto model = ModelWithX();
  AddFloats(model, "fc.weight", {1, 2}, {3, 4});
  onnx::NodeProto& gemm = AddNode(model, "Gemm", {"x", "fc.weight", ""}, {"/fc/Gemm:0"});
  gemm.set_name("/fc/Gemm");
  SetInt(gemm, "transB", 1);
  AddNode(model, "Relu", {"/fc/Gemm:0"}, {"y"}, "ai.onnx");
  EXPECT_THAT(Listing(model), ElementsAre("/fc/Gemm: /fc/Gemm:0 = gemm(x,fc.weight) transpose_b=1",
                                          "y: y = relu(/fc/Gemm:0)"));
  EXPECT_EQ(LeafNamed(ValueOrFail(Read(model)), "x").shape, (Shape{kAnySize, 2}));
}

TEST(OnnxNodes, MeanWhatTheirOpsetSays) {
  for (const auto& [opset, expected] : {std::pair(11, "y: y = softmax(x) axis=1 through_last=true"),
                                        std::pair(13, "y: y = softmax(x)")}) {
    onnx::ModelProto model = ModelWithX(opset);
    AddNode(model, "Softmax", {"x"}, {"y"});
    EXPECT_THAT(Listing(model), ElementsAre(expected));
  }
}

TEST(OnnxNodes, NameWhatIsUnsupportedAndStillLoad) {
  onnx::ModelProto model = ModelWithX();
  AddTensor(model, "packed", {2}, 17).set_raw_data("a");
  AddNode(model, "StringNormalizer", {"x"}, {"a"});
  AddNode(model, "Gelu", {"x"}, {"b"}, "com.example");
  SetInt(AddNode(model, "Cast", {"x"}, {"c"}), "to", 17);
  AddAttribute(AddNode(model, "Relu", {"x"}, {"d"}), "body", AttributeProto::GRAPH);
  EXPECT_THAT(Listing(model),
              ElementsAre("packed: packed = onnx::Constant(type float8e4m3fn)()",
                          "a: a = onnx::StringNormalizer(x)", "b: b = com.example::Gelu(x)",
                          "c: c = onnx::Cast(type float8e4m3fn)(x)",
                          "d: d = onnx::Relu(attribute body)(x)"));
  Declare(*model.mutable_graph()->add_input(), "text", {1}, TensorProto::STRING);
  ExpectRefusal(Read(model).status(), {"input \"text\"", "type string"});
}

TEST(OnnxNodes, PassOnAnUnknownAttributeForTheOpToRefuse) {
  onnx::ModelProto model = ModelWithX();
  SetInt(AddNode(model, "Add", {"x", "x"}, {"y"}), "broadcast", 1);
  EXPECT_THAT(Listing(model), ElementsAre("y: y = add(x,x) broadcast=1"));
}

TEST(OnnxNodes, ThatAreRandomShareAKeyButNotASeed) {
  onnx::ModelProto model = ModelWithX();
  AddNode(model, "Dropout", {"x"}, {"random_key"});
  EXPECT_FALSE(ValueOrFail(Read(model)).metadata.contains(metadata::kRandomKey));
  AddNode(model, "RandomNormalLike", {"x"}, {"a"});
  AddNode(model, "RandomNormalLike", {"x"}, {"b"});
  const Graph graph = ValueOrFail(Read(model));
  const ValueId key = LeafNamed(graph, graph.metadata.at(metadata::kRandomKey)).value;
  EXPECT_EQ(graph.nodes[1].inputs[1], key);
  EXPECT_EQ(graph.nodes[2].inputs[1], key);
  EXPECT_NE(graph.nodes[1].attrs.at("seed").AsInt(), graph.nodes[2].attrs.at("seed").AsInt());
}

TEST(OnnxQuantization, JoinsAPairOnlyIfItSharesItsScale) {
  onnx::ModelProto model = ModelWithX();
  for (const char* name : {"a", "b"}) AddFloats(model, name, {}, {0.5});
  AddFloats(model, "c", {}, {2});
  AddNode(model, "QuantizeLinear", {"x", "a"}, {"q"});
  AddNode(model, "DequantizeLinear", {"q", "b"}, {"y"});
  AddNode(model, "DequantizeLinear", {"q", "c"}, {"z"});
  EXPECT_THAT(Listing(model),
              ElementsAre("q: q.floats = quantize_to_floats(x,a)", "q: q = quantize(x,a)",
                          "y: y = fake_quantize(x,b)", "z: z = dequantize_floats(q.floats,c)"));
}

TEST(OnnxTable, NamesOnlyOpsThatExist) {
  const Names supported = SupportedOnnxOps();
  EXPECT_TRUE(std::ranges::is_sorted(supported));
  for (const absl::string_view name : supported) {
    const size_t dot = name.rfind('.');
    const auto* row = importers::onnx_format::OnnxRules().Find(
        dot == absl::string_view::npos ? "" : name.substr(0, dot), name.substr(dot + 1));
    ASSERT_NE(row, nullptr) << name;
    const auto* op = std::get_if<const char*>(&row->spelling);
    EXPECT_TRUE(op == nullptr || **op == 0 || ops::BuiltinOps().Resolve(*op)) << name;
  }
}

TEST(OnnxTensors, ComeInEveryEncoding) {
  onnx::ModelProto model = NewModel();
  AddTensor(model, "float", {1}).add_float_data(1.5);
  AddTensor(model, "double", {}, TensorProto::DOUBLE).add_double_data(0.1);
  AddTensor(model, "half", {1}, TensorProto::FLOAT16).add_int32_data(0xC100);
  AddTensor(model, "brain", {1}, TensorProto::BFLOAT16).add_int32_data(0x3FC0);
  AddTensor(model, "int8", {1}, TensorProto::INT8).add_int32_data(-3);
  AddTensor(model, "bool", {1}, TensorProto::BOOL).add_int32_data(256);
  AddTensor(model, "uint32", {1}, TensorProto::UINT32).add_uint64_data(4000000000);
  AddTensor(model, "int64", {1}, TensorProto::INT64).add_int64_data(-5000000000);
  AddTensor(model, "empty", {0, 3});
  AddAttribute(AddNode(model, "Constant", {}, {"node"}), "value_float", AttributeProto::FLOAT)
      .set_f(7);
  const Graph graph = ValueOrFail(Read(model));
  for (const auto& [name, value] : std::map<std::string, double>{{"float", 1.5},
                                                                 {"double", 0.1},
                                                                 {"half", -2.5},
                                                                 {"brain", 1.5},
                                                                 {"int8", -3},
                                                                 {"bool", 1},
                                                                 {"uint32", 4e9},
                                                                 {"int64", -5e9},
                                                                 {"node", 7}}) {
    EXPECT_THAT(ValuesOf(graph, name), ElementsAre(value)) << name;
  }
  EXPECT_EQ(LeafNamed(graph, "empty").data.shape(), (Shape{0, 3}));
}

TEST(OnnxTensors, ThatAreLargeReadRightAtAnyAlignment) {
  const std::vector<float> values = Counting(3000);
  const std::vector<double> expected(values.begin(), values.end());
  const ScratchFolder folder;
  for (int shift = 0; shift < 4; ++shift) {
    onnx::ModelProto model = NewModel();
    model.set_producer_name(std::string(shift, 'p'));
    AddFloats(model, "raw", {3000}, values);
    AddFloats(model, "small", {1}, {1});
    AddTensor(model, "listed", {3000}).mutable_float_data()->Add(values.begin(), values.end());
    *AddAttribute(AddNode(model, "Constant", {}, {"node"}), "value", AttributeProto::TENSOR)
         .mutable_t() = model.graph().initializer(0);
    const Graph graph = ValueOrFail(LoadGraph(folder.Write("m", model.SerializeAsString())));
    for (const char* name : {"raw", "listed", "node"}) EXPECT_EQ(ValuesOf(graph, name), expected);
    EXPECT_THAT(NamesOf(graph, graph.LeavesOf(LeafKind::kConstant)),
                ElementsAre("raw", "small", "listed", "node"));
  }
}

TEST(OnnxTensors, ThatAreSparseBecomeDense) {
  onnx::ModelProto parts = NewModel();
  AddFloats(parts, "s", {2}, {5, 6});
  TensorProto& indices = AddTensor(parts, "", {2, 2}, TensorProto::INT64);
  for (const int index : {0, 1, 1, 0}) indices.add_int64_data(index);
  onnx::ModelProto model = NewModel();
  onnx::SparseTensorProto& sparse = *model.mutable_graph()->add_sparse_initializer();
  *sparse.mutable_values() = parts.graph().initializer(0);
  *sparse.mutable_indices() = indices;
  sparse.mutable_dims()->Resize(2, 2);
  EXPECT_THAT(ValuesOf(ValueOrFail(Read(model)), "s"), ElementsAre(0, 5, 6, 0));
  sparse.mutable_indices()->set_int64_data(3, 2);
  ExpectRefusal(Read(model).status(), {"\"s\"", "index 2 is outside"});
}

TEST(OnnxParameters, AreOnlyWhatAUserWouldTrain) {
  onnx::ModelProto model = ModelWithX();
  for (const char* name : {"scale", "bias", "mean", "var", "scales", "gain", "unused"}) {
    AddFloats(model, name, {2}, {2, 3});
  }
  AddFloats(model, "half", {}, {0.5});
  AddFloats(model, "val_3", {1}, {8});
  AddFloats(model, "gamma", {1}, {8});
  AddFloats(model, "bound", {1}, {6});
  AddFloats(model, "hide", {2}, {0, -INFINITY});
  AddFloats(model, "keep", {2, 2}, {1, 0, 1, 1});
  AddNode(model, "Identity", {"var"}, {"var2"});
  AddNode(model, "BatchNormalization", {"x", "scale", "bias", "mean", "var2"}, {"a"});
  AddNode(model, "Mul", {"scales", "scales"}, {"squares"});
  AddNode(model, "Resize", {"a", "", "squares"}, {"b"});
  AddNode(model, "Clip", {"b", "bound"}, {"c"});
  AddNode(model, "Sum", {"c", "half", "val_3", "gamma", "hide", "keep", "gain"}, {"y"});
  AddOutput(model, "y");
  EXPECT_THAT(ParametersOf(model), UnorderedElementsAre("scale", "bias", "gain", "gamma"));
}

TEST(OnnxParameters, ThatPyTorchMergedAreSeparateAgain) {
  onnx::ModelProto model = ModelWithX();
  AddFloats(model, "ones", {2}, {1, 1});
  AddFloats(model, "zeros", {2}, {0, 0});
  AddNode(model, "Identity", {"ones"}, {"var"}).set_name("Identity_0");
  AddNode(model, "Identity", {"zeros"}, {"mean"}).set_name("Identity_1");
  AddNode(model, "BatchNormalization", {"x", "ones", "zeros", "mean", "var"}, {"y"});
  AddOutput(model, "y");
  EXPECT_THAT(ParametersOf(model), ElementsAre());  // Training them would move the statistics.
  model.set_producer_name("pytorch");
  EXPECT_THAT(ParametersOf(model), ElementsAre("ones", "zeros"));
  EXPECT_THAT(ValuesOf(ValueOrFail(Read(model)), "var"), ElementsAre(1, 1));
}

TEST(OnnxParameters, AnInitializerListedAsAnInputIsItsDefault) {
  onnx::ModelProto model = ModelWithX();
  AddFloats(model, "w", {2}, {2, 3});
  AddFloats(model, "t", {}, {4});
  AddInput(model, "w", {2});
  AddInput(model, "t", {});
  AddNode(model, "Sum", {"x", "w", "t"}, {"y"});
  AddOutput(model, "y");
  const Graph graph = ValueOrFail(Read(model));
  EXPECT_EQ(LeafNamed(graph, "w").kind, LeafKind::kParameter);
  EXPECT_EQ(LeafNamed(graph, "t").kind, LeafKind::kInput);
  EXPECT_THAT(ValuesOf(graph, "t"), ElementsAre(4));
  model.set_ir_version(3);  // Which lists them all.
  EXPECT_EQ(LeafNamed(ValueOrFail(Read(model)), "t").kind, LeafKind::kConstant);
}

onnx::FunctionProto& AddFunction(onnx::ModelProto& model, const std::string& name) {
  onnx::FunctionProto& function = *model.add_functions();
  function.set_name(name);
  function.set_domain("local");
  function.add_input("a");
  function.add_output("b");
  return function;
}

// Sets a field by its number, which the installed classes may be too old to know.
void SetField(google::protobuf::MessageLite& message, int number, const std::string& payload) {
  const std::string head = {static_cast<char>(number << 3 | 2), static_cast<char>(payload.size())};
  ASSERT_TRUE(message.ParseFromString(message.SerializeAsString() + head + payload));
}

TEST(OnnxFunctions, AreWrittenOutWithTheirAttributesAndOverloads) {
  onnx::ModelProto model = ModelWithX();
  onnx::FunctionProto& plain = AddFunction(model, "F");
  Fill(*plain.add_node(), "Neg", {"a"}, {"x"});
  onnx::NodeProto& softmax = Fill(*plain.add_node(), "Softmax", {"x"}, {"b"});
  softmax.set_name("soft");
  AddAttribute(softmax, "axis", AttributeProto::INT).set_ref_attr_name("along");
  onnx::NodeProto holder;
  SetInt(holder, "along", 7);
  SetField(plain, 11, holder.attribute(0).SerializeAsString());
  onnx::FunctionProto& other = AddFunction(model, "F");
  other.set_output(0, "a");
  SetField(other, 13, "other");

  AddNode(model, "F", {"x"}, {"p"}, "local");
  SetInt(AddNode(model, "F", {"p"}, {"q"}, "local"), "along", 0);
  SetField(AddNode(model, "F", {"q"}, {"r"}, "local"), 8, "other");
  EXPECT_THAT(Listing(model), ElementsAre("p/x: p/x = neg(x)", "p/soft: p = softmax(p/x) axis=7",
                                          "q/x: q/x = neg(p)", "q/soft: q = softmax(q/x) axis=0",
                                          "r: r = identity(q)"));
  SetInt(AddNode(model, "F", {"x"}, {"s"}, "local"), "axis", 0);
  ExpectRefusal(Read(model).status(), {"\"F\" has no attribute \"axis\""});
}

TEST(OnnxFunctions, MayNotRecurseOrExplode) {
  onnx::ModelProto recursive = ModelWithX();
  Fill(*AddFunction(recursive, "F").add_node(), "F", {"a"}, {"b"}, "local");
  AddNode(recursive, "F", {"x"}, {"y"}, "local");
  ExpectRefusal(Read(recursive).status(), {"\"F\" calls itself"});

  onnx::ModelProto doubling = ModelWithX();
  for (int level = 0; level < 50; ++level) {
    onnx::FunctionProto& function = AddFunction(doubling, absl::StrCat("F", level));
    Fill(*function.add_node(), absl::StrCat("F", level + 1), {"a"}, {"t"}, "local");
    Fill(*function.add_node(), absl::StrCat("F", level + 1), {"t"}, {"b"}, "local");
  }
  AddNode(doubling, "F0", {"x"}, {"y"}, "local");
  ExpectRefusal(Read(doubling).status(), {"limit of 1000000 nodes"});
}

class OnnxExternalData : public ::testing::Test {
 protected:
  OnnxExternalData() {
    for (const char* path : {"model/sub", "model2", "blobs", "snapshots/main"}) {
      fs::create_directories(folder_.Path(path));
    }
    for (const char* path : {"model/sub/w", "model2/w", "blobs/w"}) {
      folder_.Write(path, BytesOfFloats({1, 2, 3}));
    }
  }

  absl::StatusOr<Graph> Load(const std::string& location, const std::string& offset = "4",
                             const std::string& home = "model") const {
    onnx::ModelProto model = NewModel();
    MakeExternal(AddTensor(model, "w", {2}),
                 {{"location", location}, {"offset", offset}, {"length", "8"}});
    return LoadGraph(folder_.Write(home + "/m.onnx", model.SerializeAsString()));
  }

  ScratchFolder folder_;
};

TEST_F(OnnxExternalData, IsReadFromInsideTheFolder) {
  EXPECT_THAT(ValuesOf(ValueOrFail(Load("sub/w")), "w"), ElementsAre(2, 3));
  fs::create_symlink("sub/w", folder_.Path("model/link"));
  EXPECT_THAT(ValuesOf(ValueOrFail(Load("./link", "0")), "w"), ElementsAre(1, 2));
}

TEST_F(OnnxExternalData, MayNotLeadOutside) {
  fs::create_directory_symlink("../model2", folder_.Path("model/door"));
  fs::create_symlink("../blobs/w", folder_.Path("model/blob"));
  for (const std::string& location :
       Names{"../model2/w", "sub/../../model2/w", folder_.Path("model/sub/w"), "door/w", "blob"}) {
    ExpectRefusal(Load(location).status(), {"initializer \"w\"", "outside the model's folder"});
  }
}

TEST_F(OnnxExternalData, MayBeABlobOfTheSameHuggingFaceRepository) {
  fs::create_symlink("../../blobs/w", folder_.Path("snapshots/main/w"));
  EXPECT_THAT(ValuesOf(ValueOrFail(Load("w", "4", "snapshots/main")), "w"), ElementsAre(2, 3));
}

TEST_F(OnnxExternalData, MustBeThereAndWhole) {
  ExpectRefusal(Load("absent").status(), {"\"absent\"", "No such file"});
  ExpectRefusal(Load("sub").status(), {"not a regular file"});
  ExpectRefusal(Load("sub/w", "8").status(), {"cut short", "12 in all"});
  ExpectRefusal(Load("sub/w", "-4").status(), {"offset is \"-4\""});
}

onnx::ModelProto Dense() {
  onnx::ModelProto model = ModelWithX();
  AddFloats(model, "w", {2, 600}, Counting(1200));
  AddNode(model, "MatMul", {"x", "w"}, {"h"});
  SetInt(AddNode(model, "Concat", {"h", "h"}, {"y"}), "axis", 1);
  AddOutput(model, "y");
  model.mutable_opset_import()->RemoveLast();
  return model;
}

TEST(OnnxDamage, ACutAnywhereIsRefused) {
  const std::string bytes = Dense().SerializeAsString();
  for (size_t size = 3; size < bytes.size(); ++size) {
    ExpectRefusal(ReadGraph({absl::string_view(bytes).substr(0, size)}).status(), {"cut short"});
  }
}

TEST(OnnxDamage, AnInconsistencyIsNamed) {
  onnx::ModelProto model = Dense();
  model.mutable_graph()->mutable_initializer(0)->set_dims(0, 3);
  ExpectRefusal(Read(model).status(), {"\"w\"", "needs 7200 bytes, but holds 4800"});
  model = Dense();
  model.mutable_graph()->mutable_node(0)->set_input(1, "v");
  ExpectRefusal(Read(model).status(), {"\"v\"", "nothing defines"});
  model = Dense();
  model.mutable_graph()->mutable_node(1)->clear_attribute();
  ExpectRefusal(Read(model).status(), {"node \"y\" (Concat)", "\"axis\" is missing"});
}

TEST(OnnxDamage, ChangedBytesGiveAGraphOrARefusal) {
  const std::string clean = Dense().SerializeAsString();
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string bytes = clean;
    const size_t from_end = random() % 80;  // The weights lie in the middle.
    bytes[trial % 2 == 0 ? from_end : bytes.size() - 1 - from_end] = static_cast<char>(random());
    refused += ReadGraph({bytes}).ok() ? 0 : 1;
  }
  EXPECT_GT(refused, 1000);
}

}  // namespace
}  // namespace flatgrad
