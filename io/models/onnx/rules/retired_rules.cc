// Ops of the standard domain that the standard does not list: those that it tried and dropped,
// which old models still hold, and those that ONNX Runtime or tf2onnx add.
#include <limits>

#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

Value Affine(OnnxNode& node) {
  const Value scaled = node[0] * node.Take("alpha", 1.0).AsFloat();
  return scaled + node.Take("beta", 0.0).AsFloat();
}

Value Scale(OnnxNode& node) { return node[0] * node.Take("scale", 1.0).AsFloat(); }

Value ImageScaler(OnnxNode& node) {
  const Value scaled = Scale(node);
  const Tensor bias = FloatsTensor(node.Take("bias", Ints{}));
  if (bias.size() == 0) return scaled;
  return scaled + CastLike(node.Constant(bias.Reshaped({bias.size(), 1, 1})), scaled);
}

// alpha * op(beta * x).
void Stretched(OnnxNode& node) {
  const Value inner = node[0] * node.TakeRequired("beta").AsFloat();
  node.Give({Apply(node.op, {inner}) * node.TakeRequired("alpha").AsFloat()});
}

// The border is left, top, right and bottom. `scale` is the height and width to keep, if not all.
void Crop(OnnxNode& node) {
  const Ints border = node.TakeRequired("border").AsInts();
  const Ints kept = node.Take("scale", Ints{}).AsInts();
  Require(border.size() == 4 && (kept.empty() || kept.size() == 2),
          "border must have 4 numbers and scale 2, but they are ", ToString(border), " and ",
          ToString(kept));
  CheckShape(border);
  CheckShape(kept);
  const auto end = [&](int axis) {
    if (!kept.empty()) return border[1 - axis] + kept[axis];
    return border[3 - axis] > 0 ? -border[3 - axis] : std::numeric_limits<int64_t>::max();
  };
  node.attrs.Set("starts", Ints{border[1], border[0]});
  node.attrs.Set("ends", Ints{end(0), end(1)});
  node.attrs.Set("axes", Ints{2, 3});
}

// The shape is an attribute, the input's elements or the input's shape, and then `extra_shape`.
void ConstantFill(OnnxNode& node) {
  const auto listed = [&](const char* attr) {
    return node.Constant(IntsTensor(node.Take(attr, Ints{})), attr);
  };
  const bool input_as_shape = node.Take("input_as_shape", false).AsBool();
  Value shape = !node.Has(0) ? listed("shape") : input_as_shape ? node[0] : ShapeOf(node[0]);
  if (node.attrs.Find("extra_shape") != nullptr) {
    shape = Apply("concat", {shape, listed("extra_shape")});
  }
  const DType dtype = DTypeOf(node.Take("dtype", 1).AsInt());
  node.inputs = {shape,
                 node.Constant(Tensor::Scalar(dtype, node.Take("value", 0.0).AsFloat()), "value")};
}

constexpr OnnxRule kRules[] = {
    {"Affine", Affine},
    {"ConstantFill", "fill", ConstantFill},
    {"Crop", "slice", Crop},
    {"DynamicSlice", "slice"},
    {"Erfc", "erfc"},
    {"ImageScaler", ImageScaler},
    {"MemcpyFromHost MemcpyToHost", "identity"},
    {"ParametricSoftplus", "softplus", Stretched},
    {"Scale", Scale},
    {"ScaledTanh", "tanh", Stretched},
};

}  // namespace

RuleTable RetiredRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format
