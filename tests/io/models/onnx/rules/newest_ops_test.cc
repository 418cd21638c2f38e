// The ops that came after opset 26, where their rules do more than name one of ours.
#include "tests/io/models/onnx/rules/one_node.h"

namespace flatgrad {
namespace {

// Each sum is that of one block's elements times 1, 2, 3 and so on, as the onnx package's
// reference implementation decodes the bytes below.
TEST(NewestOps, EachGgufFormatDecodesAsTheStandardDoes) {
  struct Format {
    const char* name;
    int64_t elements, bytes;
    double sum;
  };
  for (const auto& [name, elements, size, sum] : std::initializer_list<Format>{
           {"q1_0", 128, 18, -77.36523438},  {"q2_0", 64, 18, -168.8349609},
           {"q4_0", 32, 18, -16.19921875},   {"q4_1", 32, 20, 1511.876953},
           {"q5_0", 32, 22, -74.01367188},   {"q5_1", 32, 24, 854.8310547},
           {"q8_0", 32, 34, 557.3369141},    {"q8_1", 32, 36, 90.35253906},
           {"q2_k", 256, 84, -2688.062939},  {"q3_k", 256, 110, 1131864.844},
           {"q4_k", 256, 144, -5091559.53},  {"q5_k", 256, 176, -6761363.269},
           {"q6_k", 256, 210, -2758.968765}, {"q8_k", 256, 292, -114356179.1},
           {"iq4_nl", 32, 18, -326.4980469}, {"iq4_xs", 256, 136, 471262.7842},
           {"tq1_0", 256, 54, -414.9975586}, {"tq2_0", 256, 66, -1318160.25},
           {"mxfp4", 32, 17, -0.6640625},    {"nvfp4", 64, 36, 16391}}) {
    Ints bytes(size);
    for (int64_t i = 0; i < size; ++i) bytes[i] = (5 * i * i + 51 * i + 120) % 251;
    const Tensor y = OneNode{"DequantizePacked",
                             29,
                             {Tensor::FromInts({kUInt8, {size}}, bytes)},
                             {{"format", absl::StrCat("gguf:", name)}, {"shape", Ints{elements}}}}
                         .Run()[0];
    double found = 0;
    for (int64_t i = 0; i < elements; ++i) found += y.DoubleAt(i) * static_cast<double>(i + 1);
    EXPECT_NEAR(found, sum, 1e-6 * std::abs(sum)) << name;
  }
}

TEST(NewestOps, UnpackUndoesPackForEachWidthOfGroupAndWord) {
  for (const auto& [radix, size] : {std::pair{2, 1}, {8, 1}, {3, 5}, {5, 13}, {7, 12}, {3, 39}}) {
    Ints codes(2 * 83);
    for (int64_t i = 0; i < std::ssize(codes); ++i) codes[i] = (i * i / 3 + radix - 1) % radix;
    const Tensor x = Tensor::FromInts({kUInt8, {83, 2}}, codes);
    for (const int word : {onnx::TensorProto::UINT8, onnx::TensorProto::UINT32}) {
      const Attrs attrs = {{"radix", radix}, {"group_size", size}, {"axis", 0}};
      OneNode pack = {"Pack", 29, {x}, attrs};
      pack.attrs.Set("output_type", word);
      ExpectResults({"Unpack", 29, {pack.Run()[0], TensorOf({}, {83}, kInt64)}, attrs}, {x});
    }
  }
}

TEST(NewestOps, AStateKeepsItsOwnDTypeBesideNarrowTokens) {
  const Tensor two = TensorOf({1, 1, 1}, {2}, kFloat16);
  ExpectResults({"LinearAttention",
                 29,
                 {two, two, two, TensorOf({1, 1, 1, 1}, {0.0001})},
                 {{"q_num_heads", 1}, {"kv_num_heads", 1}, {"update_rule", "linear"}},
                 2},
                {TensorOf({1, 1, 1}, {8}, kFloat16), TensorOf({1, 1, 1, 1}, {4.0001})});
}

TEST(NewestOps, AnyNumberButZeroTransposes) {
  ExpectResults(
      {"GroupedMatMul",
       29,
       {TensorOf({1, 1}, {3}), TensorOf({1, 2, 1}, {1, 2}), TensorOf({1, 1}, {0}, kInt32)},
       {{"transB", -1}}},
      {TensorOf({1, 1, 2}, {3, 6})});
}

TEST(NewestOps, OnlyADilatedPoolCountsWhatCeilModeAdds) {
  OneNode pool = {"AveragePool",
                  22,
                  {TensorOf({1, 1, 4}, {2, 4, 6, 8})},
                  {{"kernel_shape", Ints{2}},
                   {"strides", Ints{3}},
                   {"ceil_mode", 1},
                   {"count_include_pad", 1}}};
  ExpectResults(pool, {TensorOf({1, 1, 2}, {3, 8})});
  pool.attrs.Set("dilations", Ints{2});
  ExpectResults(pool, {TensorOf({1, 1, 2}, {4, 4})});
}

TEST(NewestOps, FlexAttentionChangesItsScoresAndSharesKeysAmongHeads) {
  onnx::ModelProto model = NewModel();
  model.add_opset_import()->set_domain("ai.onnx.preview");
  model.mutable_opset_import()->rbegin()->set_version(1);
  for (const char* name : {"q", "k", "v"}) model.mutable_graph()->add_input()->set_name(name);
  onnx::NodeProto& node =
      AddNode(model, "FlexAttention", {"q", "k", "v"}, {"y"}, "ai.onnx.preview");
  AddOutput(model, "y");
  onnx::ModelProto negation;
  negation.mutable_graph()->add_input()->set_name("scores");
  AddNode(negation, "Neg", {"scores"}, {"negated"});
  AddOutput(negation, "negated");
  *AddAttribute(node, "score_mod", onnx::AttributeProto::GRAPH).mutable_g() = negation.graph();
  const Tensor y =
      testing::RunPlan(OrRefuse(Read(model)), {{"q", TensorOf({1, 2, 1, 1}, {0, std::log(3)})},
                                               {"k", TensorOf({1, 1, 2, 1}, {0, 1})},
                                               {"v", TensorOf({1, 1, 2, 1}, {4, 8})}})[0];
  EXPECT_TRUE(testing::Close(y, TensorOf({1, 2, 1, 1}, {6, 5}), 1e-5));
}

}  // namespace
}  // namespace flatgrad
