// The ops that ONNX Runtime's optimiser writes, by results that are worked out from their formulas.
#include <gmock/gmock.h>

#include "tests/io/models/onnx/rules/one_node.h"

namespace flatgrad {
namespace {

OneNode Node(const char* op, std::vector<Tensor> inputs, Attrs attrs = {}, int outputs = 1) {
  return {op, 1, std::move(inputs), std::move(attrs), outputs, "com.microsoft"};
}

TEST(TransformerRules, NormsTakeTheSumOfTheirInputs) {
  const Tensor x = TensorOf({1, 1, 2}, {0, 3});
  const Tensor scale = TensorOf({2}, {5, 10});
  const Tensor bias = TensorOf({2}, {1, 1});
  ExpectResults(Node("SkipSimplifiedLayerNormalization", {x, x, scale, bias}),
                {TensorOf({1, 1, 2}, {1, 14})});
  ExpectResults(Node("SkipLayerNormalization", {x, x, scale, bias}),
                {TensorOf({1, 1, 2}, {-4, 11})});
}

TEST(TransformerRules, AnEmbeddingSumsThreeTablesAndCountsTheRealTokens) {
  const Tensor ids = TensorOf({1, 2}, {1, 0}, kInt32);
  const Tensor table = TensorOf({2, 2}, {0, 1, 4, 0});
  ExpectResults(
      Node("EmbedLayerNormalization",
           {ids, ids, table, table, table, TensorOf({2}, {1, 1}), TensorOf({2}, {0, 5}), ids}, {},
           3),
      {TensorOf({1, 2, 2}, {1, 4, 1, 4}), TensorOf({1}, {1}, kInt32),
       TensorOf({1, 2, 2}, {8, 1, 4, 2})});
}

TEST(TransformerRules, ActivationsAndProductsHaveTheirExtras) {
  const Tensor one = TensorOf({1, 1}, {1});
  ExpectResults(Node("BiasGelu", {one, TensorOf({1}, {-2})}), {TensorOf({1, 1}, {-0.1586553})});
  ExpectResults(Node("FastGelu", {one}), {TensorOf({1, 1}, {0.841192})});
  ExpectResults(Node("QuickGelu", {one}, {{"alpha", 2.0}}), {TensorOf({1, 1}, {0.8807971})});
  ExpectResults(
      Node("FusedMatMul", {one, TensorOf({2, 1}, {2, 4})}, {{"transB", 1}, {"alpha", 0.5}}),
      {TensorOf({1, 2}, {1, 2})});
}

TEST(TransformerRules, ARotationTakesItsPositionsSecond) {
  ExpectResults(Node("RotaryEmbedding", {TensorOf({1, 1, 2}, {1, 2}), TensorOf({1, 1}, {1}, kInt64),
                                         TensorOf({2, 1}, {1, 0}), TensorOf({2, 1}, {0, 1})}),
                {TensorOf({1, 1, 2}, {-2, 1})});
}

TEST(TransformerRules, AttentionProjectsItsInputAndStacksItsCache) {
  ExpectResults(
      Node("Attention",
           {TensorOf({1, 2, 1}, {1, 2}), TensorOf({1, 3}, {0, 1, 2}), TensorOf({3}, {0, 0, 1})},
           {{"num_heads", 1}, {"unidirectional", 1}}, 2),
      {TensorOf({1, 2, 1}, {3, 4}), TensorOf({2, 1, 1, 2, 1}, {1, 2, 3, 5})});
}

TEST(TransformerRules, GroupedAttentionRunsUnlessItAsksForWhatIsMissing) {
  const Tensor zero = TensorOf({1, 1, 1}, {0});
  const Tensor past = TensorOf({1, 1, 1, 1}, {4});
  OneNode node =
      Node("GroupQueryAttention",
           {zero, zero, zero, past, past, TensorOf({1}, {1}, kInt32), TensorOf({}, {2}, kInt32)},
           {{"num_heads", 1}, {"kv_num_heads", 1}, {"smooth_softmax", 0}});
  ExpectResults(node, {TensorOf({1, 1, 1}, {2})});
  node.attrs.Set("smooth_softmax", 1);
  EXPECT_THAT(std::string(Guarded([&] { node.Run(); }).message()),
              ::testing::HasSubstr("smooth_softmax"));
}

}  // namespace
}  // namespace flatgrad
