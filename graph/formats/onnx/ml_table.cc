// The ai.onnx.ml ops, whose tables are attributes in the file and operands in our graph.
#include "flatgrad/graph/formats/onnx/op_table.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad::onnx_format {
namespace {

void MoveFloatsToInput(OnnxNode& node, absl::string_view attr, size_t index) {
  if (const auto list = node.Take(attr)) {
    node.SetInput(index, node.Constant(attr, FloatsTensor(*list)));
  }
}

void Scaler(OnnxNode& node) {
  MoveFloatsToInput(node, "offset", 1);
  MoveFloatsToInput(node, "scale", 2);
}

void LinearModel(OnnxNode& node) {
  MoveFloatsToInput(node, "coefficients", 1);
  MoveFloatsToInput(node, "intercepts", 2);
}

// With labels that are strings, the scores can still be had.
void LinearClassifier(OnnxNode& node) {
  LinearModel(node);
  node.Take("multi_class");  // It tells how the model was fitted, and changes no result.
  node.Rename("classlabels_ints", "labels");
  if (const auto strings = node.Take("classlabels_strings")) {
    node.attrs.Set("labels", Iota(std::ssize(strings->AsStrings())));
    const std::string position = node.draft.FreshName(node.outputs[0] + ".position");
    node.draft.builder.AddNode("ai.onnx.ml::LinearClassifier(type string)", {position},
                               {std::exchange(node.outputs[0], position)}, {}, node.name);
  }
}

void Imputer(OnnxNode& node) {
  const Attr replaced_float = node.Take("replaced_value_float", 0.0);
  const Attr replaced_int = node.Take("replaced_value_int64", 0);
  const Tensor ints = IntsTensor(node.Take("imputed_value_int64s", Ints{}));
  const Tensor floats = FloatsTensor(node.Take("imputed_value_floats", Ints{}));
  const bool use_floats = floats.size() > 0;
  node.SetInput(1, node.Constant("imputed", use_floats ? floats : ints));
  node.SetInput(2, node.Constant("replaced", use_floats ? FloatsTensor(replaced_float)
                                                        : IntsTensor(replaced_int)));
}

// One of KIND_tensor, KIND_floats and KIND_int64s.
Tensor TakeColumn(OnnxNode& node, const std::string& kind) {
  if (Tensor tensor = node.TakeTensor(kind + "_tensor")) return tensor;
  if (const auto list = node.Take(kind + "_floats")) return FloatsTensor(*list);
  if (const auto list = node.Take(kind + "_int64s")) return IntsTensor(*list);
  Unsupported("type string");
}

void LabelEncoder(OnnxNode& node) {
  const Tensor keys = TakeColumn(node, "keys");
  const Tensor values = TakeColumn(node, "values");
  const Tensor default_float = FloatsTensor(node.Take("default_float", -0.0));
  const Tensor default_int = IntsTensor(node.Take("default_int64", -1));
  node.Take("default_string");
  Tensor fallback = node.TakeTensor("default_tensor");
  if (!fallback) fallback = IsFloat(values.dtype()) ? default_float : default_int;
  node.SetInput(1, node.Constant("keys", keys));
  node.SetInput(2, node.Constant("values", values));
  node.SetInput(3, node.Constant("default", fallback.Cast(values.dtype())));
}

// The map from labels to scores stays the tensor of scores, in the labels' order.
void ZipMap(OnnxNode& node) {
  node.Take("classlabels_int64s");
  node.Take("classlabels_strings");
}

constexpr Translation kMl[] = {
    {"ArrayFeatureExtractor", "select_features"},
    {"Binarizer", "binarize"},
    {"Imputer", "impute", Imputer},
    {"LabelEncoder", "lookup", LabelEncoder},
    {"LinearClassifier", "linear_classifier", LinearClassifier},
    {"LinearRegressor", "linear_regressor", LinearModel},
    {"Normalizer", "normalize_rows"},
    {"Scaler", "scale_features", Scaler},
    {"ZipMap", "identity", ZipMap},
};

}  // namespace

absl::Span<const Translation> MlTranslations() { return kMl; }

}  // namespace flatgrad::onnx_format
