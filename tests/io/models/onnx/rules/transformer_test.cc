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

TEST(OptimisedRules, AFusedLayerAddsItsResidualAndThenActivates) {
  const Tensor x = TensorOf({1, 1, 3}, {1, 2, 3});
  ExpectResults(Node("FusedConv", {x, TensorOf({1, 1, 1}, {2}), TensorOf({1}, {-4}), x},
                     {{"activation", "Clip"}, {"activation_params", std::vector<double>{0, 4}}}),
                {TensorOf({1, 1, 3}, {0, 2, 4})});
  ExpectResults(
      Node(
          "FusedGemm", {TensorOf({1, 1}, {1}), TensorOf({2, 1}, {-4, 4})},
          {{"activation", "LeakyRelu"}, {"activation_alpha", 0.25}, {"alpha", 2.0}, {"transB", 1}}),
      {TensorOf({1, 2}, {-2, 8})});
}

TEST(OptimisedRules, AxesMoveWhateverTheRank) {
  ExpectResults(Node("FusedMatMul",
                     {TensorOf({2, 3, 1}, {1, 2, 3, 4, 5, 6}), TensorOf({3, 1, 1}, {1, 10, 100})},
                     {{"transBatchA", 1}}),
                {TensorOf({3, 2, 1}, {1, 4, 20, 50, 300, 600})});
  ExpectResults(Node("NhwcMaxPool", {TensorOf({1, 1, 2, 3}, {1, 8, 3, 4, 5, 6}, kUInt8)},
                     {{"kernel_shape", Ints{1, 2}}}),
                {TensorOf({1, 1, 1, 3}, {4, 8, 6}, kUInt8)});
}

TEST(OptimisedRules, TheLayoutOfOneCpuIsRefusedWithTheWayOut) {
  const OneNode node = {"ReorderInput", 1, {TensorOf({1}, {0})}, {}, 1, "com.microsoft.nchwc"};
  EXPECT_THAT(std::string(Guarded([&] { node.Run(); }).message()),
              ::testing::HasSubstr("optimise with ORT_ENABLE_EXTENDED"));
}

TEST(HybridRules, ChosenExpertsShareATokenByTheirScores) {
  const Tensor experts = TensorOf({3, 1, 1}, {2, 100, 4});
  ExpectResults(Node("MoE",
                     {TensorOf({1, 1, 1}, {1}), TensorOf({1, 3}, {0, -1, std::log(3)}), experts,
                      TensorOf({3, 1}, {0, 0, -3}), experts},
                     {{"k", 2}, {"normalize_routing_weights", 1}}),
                {TensorOf({1, 1, 1}, {4})});
}

TEST(HybridRules, AGatedNormTakesEachHeadApart) {
  ExpectResults(
      Node("GatedRMSNorm",
           {TensorOf({4}, {1, 7, -3, 3}), TensorOf({2}, {10, 20}), TensorOf({4}, {0, 0, 0, 0})},
           {{"activation", "sigmoid"}, {"epsilon", 0.0}}),
      {TensorOf({4}, {1, 14, -5, 10})});
}

// With these sines, the second half of the result shows which position each angle followed.
TEST(TransformerRules, EachAngleFollowsOneOfThreePositions) {
  OneNode node = Node(
      "MRotaryEmbedding",
      {TensorOf({1, 1, 8}, {1, 1, 1, 1, 0, 0, 0, 0}), TensorOf({3, 1, 1}, {0, 1, 2}, kInt64),
       Tensor::Zeros({kFloat32, {3, 4}}), TensorOf({3, 4}, {1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3})},
      {{"mrope_section", Ints{2, 1, 1}}});
  ExpectResults(node, {TensorOf({1, 1, 8}, {0, 0, 0, 0, 1, 1, 2, 3})});
  node.attrs.Set("mrope_layout", 1);
  ExpectResults(node, {TensorOf({1, 1, 8}, {0, 0, 0, 0, 1, 2, 3, 1})});
}

TEST(TransformerRules, FarDistancesShareABucketOfTheBias) {
  const Tensor table = TensorOf({8, 2}, {0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 14, 15, 16, 17});
  ExpectResults(
      Node("RelativePositionBias", {table, TensorOf({}, {1}, kInt64), TensorOf({}, {6}, kInt64)},
           {{"max_distance", 8}, {"is_bidirectional", 1}}),
      {TensorOf({1, 2, 1, 6}, {0, 5, 6, 6, 7, 7, 10, 15, 16, 16, 17, 17})});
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
