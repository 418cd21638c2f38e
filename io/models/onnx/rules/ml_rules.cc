// The ai.onnx.ml ops, whose tables are attributes in the file and operands in our graph.
#include "base/refusal.h"
#include "io/models/onnx/rules/op_table.h"
#include "io/models/onnx/rules/symbol.h"
#include "io/models/onnx/rules/trees.h"

namespace flatgrad::importers::onnx_format {
namespace {

using Views = std::vector<absl::string_view>;

void MoveFloatsToInput(OnnxNode& node, absl::string_view attr, size_t index) {
  if (const auto list = node.Take(attr)) {
    node.SetInput(index, node.Constant(attr, FloatsTensor(*list)));
  }
}

// These ops take integers and float64 too, but give float32.
void InFloat32(OnnxNode& node) {
  const Symbol x = InputOf(node, 0).Apply("cast", {{"dtype", kFloat32}});
  node.inputs[0] = x.name;
}

// The cast comes last, since the offset may take away what float32 could not hold.
void Scaler(OnnxNode& node) {
  MoveFloatsToInput(node, "offset", 1);
  MoveFloatsToInput(node, "scale", 2);
  node.inputs = {node.Helper("scale_features", Views(node.inputs.begin(), node.inputs.end()))};
  node.attrs.Set("dtype", kFloat32);
}

void Normalizer(OnnxNode& node) {
  InFloat32(node);
  const Attr norm = node.Take("norm", "MAX");
  node.attrs.Set("norm", norm == "MAX" ? "HIGHEST" : norm);
}

// Each input gives so many columns, cut or filled up with zeros.
void FeatureVectorizer(OnnxNode& node) {
  const Ints widths = node.TakeRequired("inputdimensions").AsInts();
  Require(widths.size() == node.inputs.size(), "it has ", node.inputs.size(), " inputs, but ",
          widths.size(), " inputdimensions");
  for (size_t index = 0; index < widths.size(); ++index) {
    const int64_t width = widths[index];
    node.inputs[index] = InputOf(node, index)
                             .Apply("cast", {{"dtype", kFloat32}})
                             .Apply("pad", {{"pads", Ints{0, width}}, {"axes", -1}})
                             .Apply("slice", {{"starts", 0}, {"ends", width}, {"axes", -1}})
                             .Apply("reshape", {{"shape", Ints{-1, width}}})
                             .name;
  }
  node.attrs.Set("axis", 1);
}

void SupportVectors(OnnxNode& node) {
  InFloat32(node);
  MoveFloatsToInput(node, "coefficients", 1);
  MoveFloatsToInput(node, "rho", 2);
  MoveFloatsToInput(node, "support_vectors", 3);
}

void SvmRegressor(OnnxNode& node) {
  SupportVectors(node);
  node.Take("n_supports");  // There is one for each coefficient.
}

void SvmClassifier(OnnxNode& node) {
  SupportVectors(node);
  MoveFloatsToInput(node, "prob_a", 4);
  MoveFloatsToInput(node, "prob_b", 5);
  node.attrs.Set("labels", TakeClassLabels(node, "SVMClassifier", "classlabels_ints"));
}

void LinearModel(OnnxNode& node) {
  InFloat32(node);
  MoveFloatsToInput(node, "coefficients", 1);
  MoveFloatsToInput(node, "intercepts", 2);
}

void LinearClassifier(OnnxNode& node) {
  LinearModel(node);
  node.Take("multi_class");  // It tells how the model was fitted, and changes no result.
  node.attrs.Set("labels", TakeClassLabels(node, "LinearClassifier", "classlabels_ints"));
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

// A value that is no category gives zeros, or with zeros=0 an index that gather refuses.
void OneHotEncoder(OnnxNode& node) {
  if (node.attrs.Find("cats_strings") != nullptr) Unsupported("type string");
  Require(node.inputs.size() == 1, "it must have one input");
  const Tensor categories = IntsTensor(node.TakeRequired("cats_int64s"));
  const std::string positions = node.Constant("positions", IntsTensor(Iota(categories.size())));
  std::string found =
      node.Helper("lookup", {node.Helper("cast", {node.inputs[0]}, {{"dtype", kInt64}}),
                             node.Constant("categories", categories), positions,
                             node.Constant("unknown", IntsTensor(categories.size()))});
  if (!node.Take("zeros", true).AsBool()) found = node.Helper("gather", {positions, found});
  const std::string column = node.Helper("expand_dims", {found}, {{"axes", -1}});
  node.inputs = {node.Helper("equals", {column, positions})};
  node.attrs.Set("dtype", kFloat32);
}

// The map from labels to scores stays the tensor of scores, in the labels' order.
void ZipMap(OnnxNode& node) {
  node.Take("classlabels_int64s");
  node.Take("classlabels_strings");
}

constexpr Translation kMl[] = {
    {"ArrayFeatureExtractor", "select_features"},
    {"Binarizer", "binarize"},
    {"FeatureVectorizer", "concat", FeatureVectorizer},
    {"Imputer", "impute", Imputer},
    {"LabelEncoder", "lookup", LabelEncoder},
    {"LinearClassifier", "linear_classifier", LinearClassifier},
    {"LinearRegressor", "linear_regressor", LinearModel},
    {"Normalizer", "normalize_rows", Normalizer},
    {"OneHotEncoder", "cast", OneHotEncoder},
    {"SVMClassifier", "svm_classifier", SvmClassifier},
    {"SVMRegressor", "svm_regressor", SvmRegressor},
    {"Scaler", "cast", Scaler},
    {"TreeEnsemble", "", TreeEnsemble},
    {"TreeEnsembleClassifier", "", TreeEnsembleClassifier},
    {"TreeEnsembleRegressor", "", TreeEnsembleRegressor},
    {"ZipMap", "identity", ZipMap},
};

}  // namespace

absl::Span<const Translation> MlTranslations() { return kMl; }

Ints TakeClassLabels(OnnxNode& node, absl::string_view onnx_op, absl::string_view ints_attr) {
  const std::optional<Attr> strings = node.Take("classlabels_strings");
  if (!strings) return node.TakeRequired(ints_attr).AsInts();
  const std::string position = node.draft.FreshName(node.outputs[0] + ".position");
  node.draft.builder.AddNode(absl::StrCat(kMlDomain, "::", onnx_op, "(type string)"), {position},
                             {std::exchange(node.outputs[0], position)}, {}, node.name);
  return Iota(std::ssize(strings->AsStrings()));
}

}  // namespace flatgrad::importers::onnx_format
