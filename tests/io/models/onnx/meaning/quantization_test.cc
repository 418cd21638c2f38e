// Quantised models: gradients across their integers, and integers of under 8 bits.
#include "tests/io/models/onnx/rules/one_node.h"

namespace flatgrad {
namespace {

constexpr int kInt4 = 22;

class OnnxQuantizedModel : public ::testing::Test {
 protected:
  OnnxQuantizedModel() {
    AddInput(model_, "x", {2, 2});
    AddFloats(model_, "scale", {}, {0.5});
    AddOutput(model_, "y");
  }

  std::vector<double> Result() const {
    return testing::RunPlan(OrRefuse(Read(model_)), fed_)[0].ToDoubles();
  }

  // Of the sum of y.
  std::vector<double> Gradient() const {
    NamedTensors fed = fed_;
    const Graph gradients = testing::GradientGraph(OrRefuse(Read(model_)), fed, /*ones=*/true);
    return testing::RunPlan(gradients, fed)[0].ToDoubles();
  }

  onnx::ModelProto model_ = NewModel();
  NamedTensors fed_ = {{"x", TensorOf({2, 2}, {-1, 1.1, 2.4, 9})}};
};

TEST_F(OnnxQuantizedModel, TheGradientCrossesNodesBetweenAPair) {
  AddTensor(model_, "top", {}, TensorProto::UINT8).add_int32_data(7);
  AddFloats(model_, "other_scale", {}, {1.5});
  AddNode(model_, "QuantizeLinear", {"x", "scale"}, {"q"});
  AddNode(model_, "Clip", {"q", "", "top"}, {"clipped"});
  AddNode(model_, "Transpose", {"clipped"}, {"moved"});
  AddNode(model_, "DequantizeLinear", {"moved", "other_scale"}, {"y"});
  EXPECT_THAT(Result(), ElementsAre(0, 7.5, 3, 10.5));
  EXPECT_THAT(Gradient(), ElementsAre(0, 3, 3, 0));
}

TEST_F(OnnxQuantizedModel, TheGradientCrossesALayerThatIsQuantisedDynamically) {
  fed_["x"] = TensorOf({2, 2}, {-110, 0.8, 6.4, 400});  // In steps of 2.
  AddTensor(model_, "w", {2, 1}, TensorProto::INT8).set_raw_data("\x03\x07");
  AddTensor(model_, "zero", {}, TensorProto::INT8).add_int32_data(1);
  AddNode(model_, "DynamicQuantizeLinear", {"x"}, {"q", "step", "middle"});
  AddNode(model_, "MatMulInteger", {"q", "w", "middle", "zero"}, {"sums"});
  SetInt(AddNode(model_, "Cast", {"sums"}, {"floats"}), "to", TensorProto::FLOAT);
  AddNode(model_, "Mul", {"step", "scale"}, {"steps"});
  AddNode(model_, "Mul", {"floats", "steps"}, {"y"});
  EXPECT_THAT(Result(), ElementsAre(-110, 1206));
  EXPECT_THAT(Gradient(), ElementsAre(1, 3, 1, 3));
}

TEST_F(OnnxQuantizedModel, WeightsOfFourBitsAreUnpacked) {
  AddTensor(model_, "w", {3}, kInt4).set_raw_data("\x87\x0F");
  AddNode(model_, "DequantizeLinear", {"w", "scale"}, {"y"});
  EXPECT_THAT(Result(), ElementsAre(3.5, -4, -0.5));
}

TEST_F(OnnxQuantizedModel, FourBitsSaturateAtTheirOwnRange) {
  AddTensor(model_, "zero", {}, kInt4).add_int32_data(1);
  AddNode(model_, "QuantizeLinear", {"x", "scale", "zero"}, {"q"});
  AddNode(model_, "DequantizeLinear", {"q", "scale", "zero"}, {"y"});
  EXPECT_THAT(Result(), ElementsAre(-1, 1, 2.5, 3));
  EXPECT_THAT(Gradient(), ElementsAre(1, 1, 1, 0));
}

TEST_F(OnnxQuantizedModel, AnOpThatWouldMakeFourBitsOfItsOwnIsRefused) {
  AddTensor(model_, "w", {}, kInt4).add_int32_data(1);
  AddNode(model_, "CastLike", {"x", "w"}, {"y"});
  ExpectRefusal(Guarded([&] { Result(); }), {"CastLike", "4 bits"});
}

}  // namespace
}  // namespace flatgrad
