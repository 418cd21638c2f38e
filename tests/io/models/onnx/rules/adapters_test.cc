// The ONNX ops that become several nodes, by the numbers that they give.
#include "tests/io/models/onnx/models.h"
#include "tests/support/checks.h"

namespace flatgrad {
namespace {

using onnx::AttributeProto;
using onnx::NodeProto;

void SetInts(NodeProto& node, const std::string& name, const Ints& values) {
  AddAttribute(node, name, AttributeProto::INTS).mutable_ints()->Add(values.begin(), values.end());
}

void SetFloats(NodeProto& node, const std::string& name, const std::vector<float>& values) {
  AddAttribute(node, name, AttributeProto::FLOATS)
      .mutable_floats()
      ->Add(values.begin(), values.end());
}

// A model whose input x is a column.
class OnnxAdapter : public ::testing::Test {
 protected:
  NodeProto& Add(const std::string& op, const Names& inputs, const Names& outputs,
                 const std::string& domain = "ai.onnx.ml") {
    AddInput(model_, "x", {-1, 1});
    for (const std::string& output : outputs) AddOutput(model_, output);
    return AddNode(model_, op, inputs, outputs, domain);
  }

  std::vector<std::vector<double>> On(const std::vector<double>& x) const {
    const NamedTensors fed = {{"x", Tensor::FromDoubles({kFloat32, {std::ssize(x), 1}}, x)}};
    std::vector<std::vector<double>> results;
    for (const Tensor& result : testing::RunPlan(OrRefuse(Read(model_)), fed)) {
      results.push_back(result.ToDoubles());
    }
    return results;
  }

  // One tree in the older ops' form, whose leaves are 0.25 for x <= 1 and else 0.75.
  static void AddStump(NodeProto& node, const std::string& kind, int64_t false_node = 2) {
    AttributeProto& modes = AddAttribute(node, "nodes_modes", AttributeProto::STRINGS);
    for (const char* mode : {"BRANCH_LEQ", "LEAF", "LEAF"}) modes.add_strings(mode);
    SetInts(node, "nodes_treeids", {0, 0, 0});
    SetInts(node, "nodes_nodeids", {0, 1, 2});
    SetInts(node, "nodes_featureids", {0, 0, 0});
    SetFloats(node, "nodes_values", {1, 0, 0});
    SetInts(node, "nodes_truenodeids", {1, 0, 0});
    SetInts(node, "nodes_falsenodeids", {false_node, 0, 0});
    SetInts(node, kind + "_treeids", {0, 0});
    SetInts(node, kind + "_nodeids", {1, 2});
    SetInts(node, kind + "_ids", {0, 0});
    SetFloats(node, kind + "_weights", {0.25, 0.75});
  }

  onnx::ModelProto model_ = NewModel();
};

TEST_F(OnnxAdapter, ATreeRegressorAddsItsBase) {
  NodeProto& node = Add("TreeEnsembleRegressor", {"x"}, {"y"});
  AddStump(node, "target");
  SetInt(node, "n_targets", 1);
  SetFloats(node, "base_values", {10});
  EXPECT_THAT(On({1, 2}), ElementsAre(ElementsAre(10.25, 10.75)));
}

TEST_F(OnnxAdapter, ATreeClassifierWithOneScoreGivesBothProbabilities) {
  NodeProto& node = Add("TreeEnsembleClassifier", {"x"}, {"label", "scores"});
  AddStump(node, "class");
  SetInts(node, "classlabels_int64s", {5, 7});
  EXPECT_THAT(On({1, 2}), ElementsAre(ElementsAre(5, 7), ElementsAre(0.75, 0.25, 0.25, 0.75)));
}

TEST_F(OnnxAdapter, LeavesThatScoreOneOfManyTargetsLeaveTheOthersAtZero) {
  NodeProto& node = Add("TreeEnsembleRegressor", {"x"}, {"y"});
  AddStump(node, "target");
  SetInt(node, "n_targets", 3);
  EXPECT_THAT(On({1, 2}), ElementsAre(ElementsAre(0.25, 0, 0, 0.75, 0, 0)));
}

TEST_F(OnnxAdapter, ATreeThatLacksANodeIsRefused) {
  NodeProto& node = Add("TreeEnsembleRegressor", {"x"}, {"y"});
  AddStump(node, "target", /*false_node=*/9);
  SetInt(node, "n_targets", 1);
  ExpectRefusal(Read(model_).status(), {"tree 0 has no node 9"});
}

TEST_F(OnnxAdapter, ATreeTestsMembershipOfASet) {
  NodeProto& node = Add("TreeEnsemble", {"x"}, {"y"});
  SetInts(node, "nodes_modes", {6});
  for (const char* name : {"nodes_featureids", "nodes_splits", "nodes_truenodeids", "tree_roots"}) {
    SetInts(node, name, {0});
  }
  for (const char* name : {"nodes_falsenodeids", "nodes_trueleafs", "nodes_falseleafs"}) {
    SetInts(node, name, {1});
  }
  SetFloats(node, "membership_values", {2, 4});
  SetFloats(node, "leaf_weights", {8, 9});
  SetInts(node, "leaf_targetids", {0, 0});
  SetInt(node, "n_targets", 1);
  EXPECT_THAT(On({0, 2, 3, 4}), ElementsAre(ElementsAre(9, 8, 9, 8)));
}

TEST_F(OnnxAdapter, AnUnknownCategoryGivesZerosOrARefusal) {
  NodeProto& node = Add("OneHotEncoder", {"x"}, {"y"});
  SetInts(node, "cats_int64s", {7, 3});
  EXPECT_THAT(On({3, 5, 7}), ElementsAre(ElementsAre(0, 1, 0, 0, 1, 0)));
  SetInt(node, "zeros", 0);
  ExpectRefusal(Guarded([&] { On({5}); }), {"\"y\"", "out of range"});
}

TEST_F(OnnxAdapter, AdagradUpdatesTheWeightsAndTheirSquares) {
  const std::string domain = "ai.onnx.preview.training";
  onnx::OperatorSetIdProto& opset = *model_.add_opset_import();
  opset.set_domain(domain);
  opset.set_version(1);
  AddFloats(model_, "rate", {}, {5});
  AddTensor(model_, "step", {}, TensorProto::INT64).add_int64_data(1);
  AddFloats(model_, "gradient", {1, 1}, {3});
  AddFloats(model_, "squares", {1, 1}, {16});
  NodeProto& node =
      Add("Adagrad", {"rate", "step", "x", "gradient", "squares"}, {"y", "h"}, domain);
  AddAttribute(node, "epsilon", AttributeProto::FLOAT).set_f(0);
  EXPECT_THAT(On({10}), ElementsAre(ElementsAre(7), ElementsAre(25)));
}

TEST_F(OnnxAdapter, CornersAlignAtTheWholeSize) {
  AddFloats(model_, "scales", {2}, {1.75, 1});
  NodeProto& node = Add("Resize", {"x", "", "scales"}, {"y"}, "");
  AddAttribute(node, "mode", AttributeProto::STRING).set_s("linear");
  AddAttribute(node, "coordinate_transformation_mode", AttributeProto::STRING)
      .set_s("align_corners");
  EXPECT_EQ(On({0, 3})[0].back(), 3);
}

}  // namespace
}  // namespace flatgrad
