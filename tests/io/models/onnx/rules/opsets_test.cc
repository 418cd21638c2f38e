// An op means what its own opset says, and the standard's retired ops what they once meant.
#include <cmath>

#include "tests/io/models/onnx/rules/one_node.h"

namespace flatgrad {
namespace {

using Reals = std::vector<double>;

Tensor Pair(double a, double b) { return TensorOf({2}, {a, b}); }

TEST(OnnxOpsets, AWindowHasTheCoefficientsOfItsOpset) {
  const Tensor size = TensorOf({}, {2}, kInt64);
  ExpectResults({"HammingWindow", 28, {size}}, {Pair(4.0 / 46, 1)});
  ExpectResults({"HammingWindow", 29, {size}}, {Pair(0.08, 1)});
  ExpectResults({"HammingWindow", 29, {size}, {{"beta", 0.04}}}, {Pair(0.5, 0.58)});
}

TEST(OnnxOpsets, AnOpThatDidNotChangeRunsInEveryKnownOpset) {
  for (const int opset : {1, 7, 26, 29})
    ExpectResults({"Relu", opset, {Pair(-1, 2)}}, {Pair(0, 2)});
  ExpectResults({"Add", 6, {Pair(1, 2), Pair(3, 4)}, {{"broadcast", 1}}}, {Pair(4, 6)});
  ExpectResults({"Neg", 5, {Pair(1, 2)}, {{"consumed_inputs", Ints{0}}}}, {Pair(-1, -2)});
}

TEST(OnnxOpsets, ARefusalNamesAnOpsetWhoseMeaningIsNotKnown) {
  const Tensor x = Pair(1, 2);
  for (const OneNode& node : {OneNode{"Relu", 30, {x}}, OneNode{"Tile", 5, {x, x, x}},
                              OneNode{"Add", 6, {x, x}, {{"broadcast", 1}, {"axis", 0}}},
                              OneNode{"Binarizer", 6, {x}, {}, 1, "ai.onnx.ml"}}) {
    ExpectRefusal(Guarded([&] { node.Run(); }), {absl::StrCat("opset ", node.opset)});
  }
}

TEST(OnnxOpsets, GatedUnitsMultiplyByTheirSecondOperand) {
  ExpectResults({"SwiGLU", 28, {Pair(0, 1), Pair(5, 3)}, {{"alpha", 2.0}}},
                {Pair(0, 3 / (1 + std::exp(-2.0)))});
  ExpectResults({"GeGLU", 29, {Pair(0, 1), Pair(5, 2)}}, {Pair(0, 1 + std::erf(std::sqrt(0.5)))});
}

// The mean and the square become 3 and 9, and at step 1 their corrections are 1/2 and 1/4.
TEST(OnnxOpsets, AdamCorrectsItsRateAfterTheFirstStep) {
  const auto one = [](double value) { return TensorOf({}, {value}); };
  for (const auto& [count, weight] :
       {std::pair(0, 6.0), std::pair(1, 10 - 4 * std::sqrt(0.25) / 0.5),
        std::pair(2, 10 - 4 * std::sqrt(7.0 / 16) / 0.75)}) {
    ExpectResults({"Adam",
                   1,
                   {one(4), TensorOf({}, {1.0 * count}, kInt64), one(10), one(6), one(0), one(0)},
                   {{"alpha", 0.5}, {"beta", 0.75}, {"epsilon", 0.0}},
                   3,
                   "ai.onnx.preview.training"},
                  {one(weight), one(3), one(9)});
  }
}

TEST(OnnxRetiredOps, ComputeTheirFormulas) {
  const Tensor x = Pair(0, 2);
  const Attrs both = {{"alpha", 3.0}, {"beta", 0.5}};
  ExpectResults({"Affine", 8, {x}, both}, {Pair(0.5, 6.5)});
  ExpectResults({"Scale", 8, {x}, {{"scale", 4.0}}}, {Pair(0, 8)});
  ExpectResults({"ScaledTanh", 8, {x}, both}, {Pair(0, 3 * std::tanh(1.0))});
  ExpectResults({"ParametricSoftplus", 8, {x}, both},
                {Pair(3 * std::log(2.0), 3 * std::log1p(std::exp(1.0)))});
  ExpectResults({"ImageScaler",
                 8,
                 {TensorOf({1, 2, 1, 2}, {1, 2, 3, 4})},
                 {{"scale", 2.0}, {"bias", Reals{10, 20}}}},
                {TensorOf({1, 2, 1, 2}, {12, 14, 26, 28})});
  ExpectResults({"ConstantFill", 8, {x}, {{"extra_shape", Ints{1}}, {"value", 7.0}}},
                {TensorOf({2, 1}, {7, 7})});
  ExpectResults(
      {"SimplifiedLayerNormalization", 14, {Pair(1, 7), Pair(5, 10)}, {{"epsilon", 0.0}}, 2},
      {Pair(1, 14), TensorOf({1}, {0.2})});
}

TEST(OnnxRetiredOps, CropCutsABorderOrKeepsASize) {
  const Tensor image = TensorOf({1, 1, 2, 3}, {1, 2, 3, 4, 5, 6});
  ExpectResults({"Crop", 8, {image}, {{"border", Ints{1, 0, 0, 1}}}},
                {TensorOf({1, 1, 1, 2}, {2, 3})});
  ExpectResults({"Crop", 8, {image}, {{"border", Ints{1, 0, 0, 0}}, {"scale", Ints{2, 1}}}},
                {TensorOf({1, 1, 2, 1}, {2, 5})});
}

TEST(OnnxNorms, ABatchNormThatIsNotSpatialTakesOperandsOfEitherSize) {
  const Tensor x = TensorOf({1, 1, 2}, {3, 5});
  const Attrs attrs = {{"spatial", 0}, {"epsilon", 0.0}};
  const auto row = [](double a, double b) { return TensorOf({1, 2}, {a, b}); };
  ExpectResults({"BatchNormalization", 8, {x, row(2, 1), row(1, 0), row(1, 2), row(4, 9)}, attrs},
                {TensorOf({1, 1, 2}, {3, 1})});
  const Tensor one = TensorOf({1}, {1});
  ExpectResults({"BatchNormalization", 8, {x, one, one, one, one}, attrs}, {x});
}

TEST(OnnxNorms, ABatchNormWithFiveOutputsTrainsAndSavesItsStatistics) {
  const auto one = [](double value) { return TensorOf({1}, {value}); };
  ExpectResults({"BatchNormalization",
                 12,
                 {TensorOf({2, 1}, {1, 5}), one(1), one(0), one(1), one(2)},
                 {{"epsilon", 0.0}, {"momentum", 0.5}},
                 5},
                {TensorOf({2, 1}, {-1, 1}), one(2), one(3), one(3), one(0.5)});
}

TEST(OnnxNorms, MeanVarianceNormalizationHasThreeForms) {
  const auto image = [](const Reals& values) { return TensorOf({1, 2, 1, 2}, values); };
  const Tensor x = image({0, 4, 4, 0});
  ExpectResults({"MeanVarianceNormalization",
                 8,
                 {image({0, 2, 4, 10})},
                 {{"across_channels", 1}, {"normalize_variance", 0}}},
                {image({-4, -2, 0, 6})});
  ExpectResults({"MeanVarianceNormalization", 8, {x}}, {image({-1, 1, 1, -1})});
  ExpectResults({"MeanVarianceNormalization", 29, {x}, {{"axes", Ints{}}, {"epsilon", 2.0}}},
                {image({-0.5, 0.5, 0.5, -0.5})});
}

TEST(OnnxNorms, ALayerNormsStatisticsHaveTheStashType) {
  const Tensor x = TensorOf({2}, {1, 5}, kFloat64);
  ExpectResults({"LayerNormalization", 17, {x, x}, {}, 2}, {TensorOf({1}, {3})});
  ExpectResults({"LayerNormalization", 17, {x, x}, {{"stash_type", 11}}, 2},
                {TensorOf({1}, {3}, kFloat64)});
}

OneNode Classical(const char* op, std::vector<Tensor> inputs, Attrs attrs, int outputs = 1) {
  return {op, 3, std::move(inputs), std::move(attrs), outputs, "ai.onnx.ml"};
}

TEST(OnnxClassicalOps, GiveFloat32WhateverTheyAreFed) {
  for (const DType dtype : {kFloat64, kInt64}) {
    const Tensor x = TensorOf({1, 2}, {3, -4}, dtype);
    ExpectResults(Classical("Normalizer", {x}, {{"norm", "L2"}}), {TensorOf({1, 2}, {0.6, -0.8})});
    ExpectResults(Classical("Normalizer", {x}, {}), {TensorOf({1, 2}, {1, -4.0 / 3})});
    ExpectResults(Classical("Scaler", {x}, {{"offset", Reals{1}}, {"scale", Reals{2}}}),
                  {TensorOf({1, 2}, {4, -10})});
    ExpectResults(Classical("LinearRegressor", {x}, {{"coefficients", Reals{2, 1}}}),
                  {TensorOf({1, 1}, {2})});
    ExpectResults(Classical("FeatureVectorizer", {x, x}, {{"inputdimensions", Ints{1, 3}}}),
                  {TensorOf({1, 4}, {3, 3, -4, 0})});
  }
}

// The three pairs agree exactly with the probabilities 1/2, 1/4 and 1/4, which the coupling finds
// to its tolerance.
TEST(OnnxClassicalOps, AnSvmCouplesItsPairsIntoProbabilities) {
  const std::vector<Tensor> results = Classical("SVMClassifier", {TensorOf({1, 1}, {0})},
                                                {{"classlabels_ints", Ints{7, 8, 9}},
                                                 {"vectors_per_class", Ints{1, 1, 1}},
                                                 {"support_vectors", Reals{1, 2, 3}},
                                                 {"coefficients", Reals(6, 1)},
                                                 {"rho", Reals{std::log(2.0), std::log(2.0), 0}},
                                                 {"prob_a", Reals(3, -1)},
                                                 {"prob_b", Reals(3, 0)}},
                                                2)
                                          .Run();
  EXPECT_THAT(results[0].ToDoubles(), ElementsAre(7));
  EXPECT_THAT(results[1].ToDoubles(),
              ::testing::Pointwise(::testing::DoubleNear(2e-3), Reals{0.5, 0.25, 0.25}));
}

TEST(OnnxClassicalOps, TreesMayGiveTheirHighestLeaf) {
  const Ints zeros = {0, 0};
  ExpectResults(Classical("TreeEnsembleRegressor", {TensorOf({1, 1}, {0})},
                          {{"aggregate_function", "MAX"},
                           {"n_targets", 2},
                           {"nodes_modes", Names{"LEAF", "LEAF"}},
                           {"nodes_treeids", Ints{0, 1}},
                           {"nodes_nodeids", zeros},
                           {"nodes_featureids", zeros},
                           {"nodes_values", zeros},
                           {"nodes_truenodeids", zeros},
                           {"nodes_falsenodeids", zeros},
                           {"target_treeids", Ints{0, 1}},
                           {"target_nodeids", zeros},
                           {"target_ids", zeros},
                           {"target_weights", Reals{-3, -2}}}),
                {TensorOf({1, 2}, {-2, 0})});
}

}  // namespace
}  // namespace flatgrad
