// Ops of the standard domain that the standard does not list: those that it tried and dropped,
// which old models still hold, and those that ONNX Runtime adds. They mean what they do there.
#include <limits>

#include "base/refusal.h"
#include "io/models/onnx/rules/norms.h"
#include "io/models/onnx/rules/op_table.h"
#include "io/models/onnx/rules/symbol.h"

namespace flatgrad::importers::onnx_format {
namespace {

void Affine(OnnxNode& node) {
  const Symbol scaled = InputOf(node, 0) * node.Take("alpha", 1.0).AsFloat();
  Give(scaled + node.Take("beta", 0.0).AsFloat());
}

void Scale(OnnxNode& node) { Give(InputOf(node, 0) * node.Take("scale", 1.0).AsFloat()); }

void ImageScaler(OnnxNode& node) {
  const Symbol scaled = InputOf(node, 0) * node.Take("scale", 1.0).AsFloat();
  const Tensor bias = FloatsTensor(node.Take("bias", Ints{}));
  Give(bias.size() == 0 ? scaled : scaled + scaled.Numbers(bias.Reshaped({bias.size(), 1, 1})));
}

// alpha * op(beta * x).
void Stretched(OnnxNode& node) {
  const Symbol inner = InputOf(node, 0) * node.TakeRequired("beta").AsFloat();
  Give(inner.Apply(node.op) * node.TakeRequired("alpha").AsFloat());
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
    return node.Constant(attr, IntsTensor(node.Take(attr, Ints{})));
  };
  const bool input_as_shape = node.Take("input_as_shape", false).AsBool();
  std::string shape = !node.HasInput(0) ? listed("shape")
                      : input_as_shape  ? node.inputs[0]
                                        : node.Helper("shape_of", {node.inputs[0]});
  if (node.attrs.Find("extra_shape") != nullptr) {
    shape = node.Helper("concat", {shape, listed("extra_shape")});
  }
  const DType dtype = DTypeOf(node.Take("dtype", 1).AsInt());
  node.inputs = {shape,
                 node.Constant("value", Tensor::Scalar(dtype, node.Take("value", 0.0).AsFloat()))};
}

// The second output is the factor that normalises, which a layer norm of x and -x gives too.
void SimplifiedLayerNorm(OnnxNode& node) {
  TakeStashType(node);
  if (node.outputs.size() != 2) return;
  const Symbol x = InputOf(node, 0);
  const std::string balanced = node.Helper("concat", {x.name, x.Apply("neg").name}, {{"axis", -1}});
  node.draft.builder.AddNode("layer_norm", {balanced}, {"", "", node.outputs[1]}, node.attrs,
                             node.name);
  node.outputs.pop_back();
}

constexpr Translation kRetired[] = {
    {"Affine", "", Affine},
    {"ConstantFill", "fill", ConstantFill},
    {"Crop", "slice", Crop},
    {"DynamicSlice", "slice"},
    {"ImageScaler", "", ImageScaler},
    {"MemcpyFromHost", "identity"},
    {"MemcpyToHost", "identity"},
    {"ParametricSoftplus", "softplus", Stretched},
    {"Scale", "", Scale},
    {"ScaledTanh", "tanh", Stretched},
    {"SimplifiedLayerNormalization", "rms_norm", SimplifiedLayerNorm},
};

}  // namespace

absl::Span<const Translation> RetiredTranslations() { return kRetired; }

}  // namespace flatgrad::importers::onnx_format
