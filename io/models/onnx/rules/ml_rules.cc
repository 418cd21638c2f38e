// The ai.onnx.ml ops, whose tables are attributes in the file and operands in our graph.
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

void MoveFloatsToInput(OnnxNode& node, absl::string_view attr, size_t index) {
  if (const auto list = node.Take(attr)) {
    node.SetInput(index, node.Constant(FloatsTensor(*list), attr));
  }
}

// These ops take integers and float64 too, but give float32.
void InFloat32(OnnxNode& node) { node.inputs[0] = Cast(node[0], kFloat32); }

// The cast comes last, since the offset may take away what float32 could not hold.
void Scaler(OnnxNode& node) {
  MoveFloatsToInput(node, "offset", 1);
  MoveFloatsToInput(node, "scale", 2);
  node.inputs = node.ApplyAll("scale_features", node.inputs, {}, 1);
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
    Value x = Apply("pad", {Cast(node[index], kFloat32)}, {{"pads", Ints{0, width}}, {"axes", -1}});
    x = Apply("slice", {x}, {{"starts", 0}, {"ends", width}, {"axes", -1}});
    node.inputs[index] = Reshape(x, {-1, width});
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
  node.SetInput(1, node.Constant(use_floats ? floats : ints, "imputed"));
  node.SetInput(2,
                node.Constant(use_floats ? FloatsTensor(replaced_float) : IntsTensor(replaced_int),
                              "replaced"));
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
  node.SetInput(1, node.Constant(keys, "keys"));
  node.SetInput(2, node.Constant(values, "values"));
  node.SetInput(3, node.Constant(fallback.Cast(values.dtype()), "default"));
}

// A value that is no category gives zeros, or with zeros=0 an index that gather refuses.
void OneHotEncoder(OnnxNode& node) {
  if (node.attrs.Find("cats_strings") != nullptr) Unsupported("type string");
  Require(node.inputs.size() == 1, "it must have one input");
  const Ints categories = node.TakeRequired("cats_int64s").AsInts();
  const Value positions = node.IntsConstant(Iota(std::ssize(categories)), "positions");
  Value found =
      Apply("lookup", {Cast(node[0], kInt64), node.IntsConstant(categories, "categories"),
                       positions, node.IntsConstant({std::ssize(categories)}, "unknown")});
  if (!node.Take("zeros", true).AsBool()) found = Apply("gather", {positions, found});
  node.inputs = {found, node.IntsConstant({std::ssize(categories)}, "depth"),
                 node.Constant(Tensor::FromInts({kFloat32, {2}}, {0, 1}), "values")};
}

// The map from labels to scores stays the tensor of scores, in the labels' order.
void ZipMap(OnnxNode& node) {
  node.Take("classlabels_int64s");
  node.Take("classlabels_strings");
}

constexpr OnnxRule kRules[] = {
    {"ArrayFeatureExtractor", "select_features"},
    {"Binarizer", "binarize"},
    {"FeatureVectorizer", "concat", FeatureVectorizer},
    {"Imputer", "impute", Imputer},
    {"LabelEncoder", "lookup", LabelEncoder},
    {"LinearClassifier", "linear_classifier", LinearClassifier},
    {"LinearRegressor", "linear_regressor", LinearModel},
    {"Normalizer", "normalize_rows", Normalizer},
    {"OneHotEncoder", "onehot", OneHotEncoder},
    {"SVMClassifier", "svm_classifier", SvmClassifier},
    {"SVMRegressor", "svm_regressor", SvmRegressor},
    {"Scaler", "cast", Scaler},
    {"ZipMap", "identity", ZipMap},
};

}  // namespace

RuleTable MlRules() { return kRules; }

Ints TakeClassLabels(OnnxNode& node, absl::string_view onnx_op, absl::string_view ints_attr) {
  const std::optional<Attr> strings = node.Take("classlabels_strings");
  if (!strings) return node.TakeRequired(ints_attr).AsInts();
  const Value label = std::exchange(node.outputs[0], node.Fresh("position"));
  node.AddNode(UnsupportedOp(kMlDomain, onnx_op, "type string"), {node.outputs[0]}, {label});
  return Iota(std::ssize(strings->AsStrings()));
}

}  // namespace flatgrad::importers::onnx_format
