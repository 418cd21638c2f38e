#include "flatgrad/graph/formats/onnx/op_table.h"

#include <algorithm>
#include <bit>

#include "flatgrad/graph/formats/onnx/control_flow.h"
#include "flatgrad/graph/formats/onnx/reader.h"
#include "flatgrad/graph/formats/onnx/sequences.h"
#include "flatgrad/graph/random.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad::onnx_format {
namespace {

// For the ops whose meaning changed in opset 7 or before with no attribute to show it.
void Since7(OnnxNode& node) {
  if (node.opset < 7) Unsupported(absl::StrCat("opset ", node.opset));
}

void Constant(OnnxNode& node) {
  Tensor value = node.TakeTensor("value");
  if (!value) value = node.TakeTensor("sparse_value");
  if (const auto list = node.Take("value_floats")) value = FloatsTensor(*list);
  if (const auto list = node.Take("value_ints")) value = IntsTensor(*list);
  if (const auto one = node.Take("value_float")) value = Tensor::Scalar(kFloat32, one->AsFloat());
  if (const auto one = node.Take("value_int"))
    value = Tensor::FromInts({kInt64, {}}, {one->AsInt()});
  if (node.Take("value_string") || node.Take("value_strings")) Unsupported("type string");
  Require(value && node.attrs.empty() && node.tensors.empty() && node.outputs.size() == 1,
          "it must have one output, and its value as its only attribute");
  node.draft.builder.Constant(node.outputs[0], std::move(value));
}

// Element-wise ops.

void Cast(OnnxNode& node) {
  node.RenameType("to", "dtype");
  node.Take("saturate");  // These two apply to 8-bit floats only.
  node.Take("round_mode");
}

void BitShift(OnnxNode& node) {
  const std::string direction = node.TakeRequired("direction").AsString();
  Require(direction == "LEFT" || direction == "RIGHT", "direction is ", Quoted(direction),
          ", but must be LEFT or RIGHT");
  if (direction == "RIGHT") node.op = "rshift_bits";
}

void Mod(OnnxNode& node) {
  if (node.Take("fmod", false).AsBool()) node.op = "truncatemod";
}

void IsInf(OnnxNode& node) {
  node.Rename("detect_negative", "negative");
  node.Rename("detect_positive", "positive");
}

void ThresholdedRelu(OnnxNode& node) { node.attrs.Set("threshold", node.Take("alpha", 1.0)); }

// Nearly every use has two operands, and is then the plain op.
void Variadic(OnnxNode& node) {
  if (node.inputs.size() != 2) node.op += "_n";
}

// Shapes and indexing.

void Reshape(OnnxNode& node) {
  if (!node.Take("allowzero", false).AsBool()) node.attrs.Set("zero_copies", true);
}

void Concat(OnnxNode& node) { node.attrs.Set("axis", node.TakeRequired("axis")); }

void Split(OnnxNode& node) {
  node.Rename("split", "sizes");
  const int64_t count = std::ssize(node.outputs);
  const int64_t stated = node.Take("num_outputs", count).AsInt();
  Require(stated == count, "num_outputs is ", stated, ", but it has ", count, " outputs");
}

void ConstantOfShape(OnnxNode& node) {
  Tensor value = node.TakeTensor("value");
  if (!value) value = Tensor::Scalar(kFloat32, 0);
  Require(value.size() == 1, "its value must be one element, but is ", ToString(value.type()));
  node.SetInput(1, node.Constant("value", value.Reshaped({})));
}

// The forerunner of ConstantOfShape, which PyTorch writes for opsets 7 and 8.
void ConstantFill(OnnxNode& node) {
  if (!node.Take("input_as_shape", false).AsBool()) Unsupported("input_as_shape=0");
  const DType dtype = DTypeOf(node.Take("dtype", 1).AsInt());
  node.SetInput(1,
                node.Constant("value", Tensor::Scalar(dtype, node.Take("value", 0.0).AsFloat())));
}

// With align_corners and a scale that gives no whole size, ONNX's tests stretch the corners to the
// fractional size. PyTorch, like ONNX Runtime, takes the whole one, and that is what its files
// mean.
void Resize(OnnxNode& node) {
  if (node.opset < 11) node.op = "upsample";
  const Attr* mapping = node.attrs.Find("coordinate_transformation_mode");
  if (node.draft.from_pytorch && mapping != nullptr && *mapping == "align_corners") {
    node.attrs.Set("whole_sizes", true);
  }
}

void TfIdfVectorizer(OnnxNode& node) {
  if (node.attrs.Find("pool_strings") != nullptr) Unsupported("type string");
  node.SetInput(1, node.Constant("pool", IntsTensor(node.TakeRequired("pool_int64s"))));
  node.SetInput(2, node.Constant("columns", IntsTensor(node.TakeRequired("ngram_indexes"))));
  if (const auto weights = node.Take("weights")) {
    node.SetInput(3, node.Constant("weights", FloatsTensor(*weights)));
  }
}

// Every value that we have is a tensor, so an optional holds one unless it is left out.
// Reductions, norms and layers.

void KeepDims(OnnxNode& node) { node.attrs.Set("keep_dims", node.Take("keepdims", 1).AsBool()); }

void Reduce(OnnxNode& node) {
  KeepDims(node);
  node.Rename("noop_with_empty_axes", "noop_if_no_axes");
}

// Before opset 13, all the axes from `axis` on count as one.
void Softmax(OnnxNode& node) {
  if (node.opset >= 13) return;
  node.Default("axis", 1);
  if (node.attrs.at("axis").AsInt() != -1) node.attrs.Set("through_last", true);
}

// We compute in float32 at the least, which is what a request for that or less asks.
void TakePrecision(OnnxNode& node, absl::string_view attr) {
  const int64_t type = node.Take(attr, 0).AsInt();
  if (type != 0 && DTypeOf(type) == kFloat64) Unsupported(absl::StrCat(attr, " float64"));
}

void Stash(OnnxNode& node) { TakePrecision(node, "stash_type"); }

void BatchNorm(OnnxNode& node) {
  Since7(node);
  if (!node.Take("spatial", true).AsBool()) Unsupported("spatial=0");
  if (node.outputs.size() > 3) Unsupported("saved_mean and saved_var");
  if (node.Take("training_mode", node.outputs.size() > 1).AsBool())
    node.attrs.Set("training", true);
}

// Before opset 21 there is a scale and a bias for each group, not for each channel.
void GroupNorm(OnnxNode& node) {
  Stash(node);
  const int64_t groups = node.TakeRequired("num_groups").AsInt();
  if (node.opset >= 21) return node.attrs.Set("groups", groups);
  Require(node.inputs.size() == 3, "it must have 3 inputs");
  const std::string x = node.inputs[0];
  const std::string grouped =
      node.Helper("reshape", {x}, {{"shape", Ints{0, groups, -1}}, {"zero_copies", true}});
  const std::string y = node.Helper("instance_norm", {grouped, node.inputs[1], node.inputs[2]},
                                    std::exchange(node.attrs, {}));
  node.op = "reshape";
  node.inputs = {y, node.Helper("shape_of", {x})};
}

void Gemm(OnnxNode& node) {
  node.Rename("transA", "transpose_a");
  node.Rename("transB", "transpose_b");
}

void Blocks(OnnxNode& node) { node.Rename("blocksize", "block_size"); }

void Attention(OnnxNode& node) {
  node.Rename("is_causal", "causal");
  node.RenameType("softmax_precision", "softmax_precision");
}

void Quantize(OnnxNode& node) {
  node.RenameType("output_dtype", "dtype");
  node.RenameType("precision", "precision");
  node.Take("saturate");  // For 8-bit floats only.
}

// Before opset 20, the modes were "bilinear" and "bicubic".
void GridSample(OnnxNode& node) {
  const std::string mode = node.Take("mode", "linear").AsString();
  node.attrs.Set("mode", mode.starts_with("bi") ? mode.substr(2) : mode);
}

void RoiAlign(OnnxNode& node) {
  if (node.opset < 16) node.Default("coordinate_transformation_mode", "output_half_pixel");
}

void Dft(OnnxNode& node) {
  if (node.opset < 20) node.Default("axis", 1);
}

void Window(OnnxNode& node) { node.RenameType("output_datatype", "dtype"); }
void Typed(OnnxNode& node) { node.RenameType("dtype", "dtype"); }

// Random ops. Each node draws its own stream from the graph's one key.

void AddKey(OnnxNode& node, size_t index) {
  const std::optional<Attr> seed = node.Take("seed");
  const uint64_t stream =
      seed ? std::bit_cast<uint64_t>(seed->AsFloat()) : RandomKey(0, node.outputs[0]);
  // 53 bits, which JSON holds exactly.
  node.attrs.Set("seed", static_cast<int64_t>(RandomBits(stream, 0) >> 11));
  node.SetInput(index, node.draft.RandomKey());
}

void Random(OnnxNode& node) {
  Typed(node);
  AddKey(node, 1);
}

void Dropout(OnnxNode& node) {
  Since7(node);
  if (node.HasInput(2)) return AddKey(node, 3);
  node.Take("seed");  // Nothing is drawn in inference.
  if (node.opset < 10 && node.outputs.size() == 2 && node.HasInput(0)) {
    // The mask had the data's type.
    node.draft.builder.AddNode("ones_like", {node.inputs[0]}, {node.outputs[1]}, {}, node.name);
    node.outputs.pop_back();
  }
}

constexpr Translation kStandard[] = {
    {"Abs", "abs"},
    {"Acos", "acos"},
    {"Acosh", "acosh"},
    {"Add", "add"},
    {"AffineGrid", "affine_grid"},
    {"And", "boolean_and"},
    {"ArgMax", "argmax", KeepDims},
    {"ArgMin", "argmin", KeepDims},
    {"Asin", "asin"},
    {"Asinh", "asinh"},
    {"Atan", "atan"},
    {"Atanh", "atanh"},
    {"Attention", "multi_head_attention", Attention},
    {"AveragePool", "average_pool"},
    {"BatchNormalization", "batch_norm", BatchNorm},
    {"Bernoulli", "bernoulli", Random},
    {"BitCast", "bitcast", Cast},
    {"BitShift", "shift_bits", BitShift},
    {"BitwiseAnd", "bitwise_and"},
    {"BitwiseNot", "toggle_bits"},
    {"BitwiseOr", "bitwise_or"},
    {"BitwiseXor", "bitwise_xor"},
    {"BlackmanWindow", "blackman_window", Window},
    {"Cast", "cast", Cast},
    {"CastLike", "cast_like", Cast},
    {"Ceil", "ceil"},
    {"Celu", "celu"},
    {"CenterCropPad", "center_crop_pad"},
    {"Clip", "clip"},
    {"Col2Im", "col2im"},
    {"Compress", "compress"},
    {"Concat", "concat", Concat},
    {"ConcatFromSequence", "concat_list", ConcatFromSequence},
    {"Constant", "", Constant},
    {"ConstantFill", "fill", ConstantFill},
    {"ConstantOfShape", "fill", ConstantOfShape},
    {"Conv", "conv"},
    {"ConvInteger", "conv_integer"},
    {"ConvTranspose", "conv_transpose"},
    {"Cos", "cos"},
    {"Cosh", "cosh"},
    {"CumProd", "cumprod"},
    {"CumSum", "cumsum"},
    {"DFT", "dft", Dft},
    {"DeformConv", "deform_conv"},
    {"DepthToSpace", "depth_to_space", Blocks},
    {"DequantizeLinear", "dequantize", Quantize},
    {"Det", "matrix_determinant"},
    {"Div", "divide"},
    {"Dropout", "dropout", Dropout},
    {"DynamicQuantizeLinear", "dynamic_quantize"},
    {"Einsum", "einsum"},
    {"Elu", "elu"},
    {"Equal", "equals"},
    {"Erf", "erf"},
    {"Exp", "exp"},
    {"Expand", "broadcast_to", [](OnnxNode& node) { node.attrs.Set("both_ways", true); }},
    {"EyeLike", "eye_like", Typed},
    {"Flatten", "flatten"},
    {"Floor", "floor"},
    {"GRU", "gru", Since7},
    {"Gather", "gather"},
    {"GatherElements", "gather_elements"},
    {"GatherND", "gather_nd"},
    {"Gelu", "gelu"},
    {"Gemm", "gemm", Gemm},
    {"GlobalAveragePool", "global_average_pool"},
    {"GlobalLpPool", "global_lp_pool"},
    {"GlobalMaxPool", "global_max_pool"},
    {"Greater", "greater"},
    {"GreaterOrEqual", "greater_equal"},
    {"GridSample", "grid_sample", GridSample},
    {"GroupNormalization", "group_norm", GroupNorm},
    {"HammingWindow", "hamming_window", Window},
    {"HannWindow", "hann_window", Window},
    {"HardSigmoid", "hardsigmoid"},
    {"HardSwish", "hardswish"},
    {"Hardmax", "hardmax", Softmax},
    {"Identity", "identity", Identity},
    {"If", "", If},
    {"InstanceNormalization", "instance_norm"},
    {"IsInf", "isinf", IsInf},
    {"IsNaN", "isnan"},
    {"LRN", "lrn"},
    {"LSTM", "lstm", Since7},
    {"LayerNormalization", "layer_norm", Stash},
    {"LeakyRelu", "leaky_relu"},
    {"Less", "less"},
    {"LessOrEqual", "less_equal"},
    {"Log", "log"},
    {"LogSoftmax", "log_softmax", Softmax},
    {"Loop", "", Loop},
    {"LpNormalization", "lp_normalize"},
    {"LpPool", "lp_pool"},
    {"MatMul", "matmul"},
    {"MatMulInteger", "matmul_integer"},
    {"Max", "maximum", Variadic},
    {"MaxPool", "max_pool"},
    {"MaxUnpool", "max_unpool"},
    {"Mean", "mean_n"},
    {"MeanVarianceNormalization", "mean_variance_norm"},
    {"MelWeightMatrix", "mel_weight_matrix", Window},
    {"Min", "minimum", Variadic},
    {"Mish", "mish"},
    {"Mod", "floormod", Mod},
    {"Mul", "multiply"},
    {"Multinomial", "multinomial", Random},
    {"Neg", "neg"},
    {"NegativeLogLikelihoodLoss", "nll_loss"},
    {"NonMaxSuppression", "non_max_suppression"},
    {"NonZero", "nonzero"},
    {"Not", "boolean_not"},
    {"OneHot", "onehot"},
    {"Optional", "", Optional},
    {"OptionalGetElement", "", OptionalGetElement},
    {"OptionalHasElement", "", OptionalHasElement},
    {"Or", "boolean_or"},
    {"PRelu", "prelu", Since7},
    {"Pad", "pad"},
    {"Pow", "raise"},
    {"QLinearConv", "quantized_conv"},
    {"QLinearMatMul", "quantized_matmul"},
    {"QuantizeLinear", "quantize", Quantize},
    {"RMSNormalization", "rms_norm", Stash},
    {"RNN", "rnn", Since7},
    {"RandomNormal", "random_normal", Random},
    {"RandomNormalLike", "random_normal", Random},
    {"RandomUniform", "random_uniform", Random},
    {"RandomUniformLike", "random_uniform", Random},
    {"Range", "range"},
    {"Reciprocal", "reciprocal"},
    {"ReduceL1", "reduce_norm1", Reduce},
    {"ReduceL2", "reduce_norm2", Reduce},
    {"ReduceLogSum", "reduce_logsum", Reduce},
    {"ReduceLogSumExp", "reduce_logsumexp", Reduce},
    {"ReduceMax", "reduce_max", Reduce},
    {"ReduceMean", "reduce_mean", Reduce},
    {"ReduceMin", "reduce_min", Reduce},
    {"ReduceProd", "reduce_prod", Reduce},
    {"ReduceSum", "reduce_sum", Reduce},
    {"ReduceSumSquare", "reduce_sqnorm", Reduce},
    {"Relu", "relu"},
    {"Reshape", "reshape", Reshape},
    {"Resize", "resize", Resize},
    {"ReverseSequence", "reverse_sequence"},
    {"RoiAlign", "roi_align", RoiAlign},
    {"RotaryEmbedding", "rotary_embedding"},
    {"Round", "round"},
    {"STFT", "stft"},
    {"Scan", "", Scan},
    {"Scatter", "scatter_elements"},
    {"ScatterElements", "scatter_elements"},
    {"ScatterND", "scatter_nd"},
    {"Selu", "selu"},
    {"SequenceAt", "read_list", TakesSequence},
    {"SequenceConstruct", "list_of", GivesSequence},
    {"SequenceEmpty", "create_list", SequenceEmpty},
    {"SequenceErase", "erase_list", EditsSequence},
    {"SequenceInsert", "insert_list", EditsSequence},
    {"SequenceLength", "size_list", TakesSequence},
    {"SequenceMap", "", SequenceMap},
    {"Shape", "shape_of"},
    {"Shrink", "shrink"},
    {"Sigmoid", "sigmoid"},
    {"Sign", "sign"},
    {"Sin", "sin"},
    {"Sinh", "sinh"},
    {"Size", "size"},
    {"Slice", "slice"},
    {"Softmax", "softmax", Softmax},
    {"SoftmaxCrossEntropyLoss", "softmax_cross_entropy"},
    {"Softplus", "softplus"},
    {"Softsign", "softsign"},
    {"SpaceToDepth", "space_to_depth", Blocks},
    {"Split", "split", Split},
    {"SplitToSequence", "split_list", SplitToSequence},
    {"Sqrt", "sqrt"},
    {"Squeeze", "squeeze"},
    {"Sub", "subtract"},
    {"Sum", "sum_n", [](OnnxNode& node) { node.op = node.inputs.size() == 2 ? "add" : "sum_n"; }},
    {"Swish", "swish"},
    {"Tan", "tan"},
    {"Tanh", "tanh"},
    {"TensorScatter", "tensor_scatter"},
    {"TfIdfVectorizer", "tf_idf", TfIdfVectorizer},
    {"ThresholdedRelu", "thresholdedrelu", ThresholdedRelu},
    {"Tile", "tile"},
    {"TopK", "top_k"},
    {"Transpose", "transpose", [](OnnxNode& node) { node.Rename("perm", "permutation"); }},
    {"Trilu", "trilu"},
    {"Unique", "unique"},
    {"Unsqueeze", "expand_dims"},
    {"Upsample", "upsample", Since7},
    {"Where", "where"},
    {"Xor", "boolean_xor"},
};

absl::Span<const Translation> TranslationsOf(absl::string_view domain) {
  if (domain.empty()) return kStandard;
  if (domain == kMlDomain) return MlTranslations();
  if (domain == kTrainingDomain) return TrainingTranslations();
  return {};
}

}  // namespace

const Translation* FindTranslation(absl::string_view domain, absl::string_view onnx_op) {
  const absl::Span<const Translation> table = TranslationsOf(domain);
  const auto* found = std::ranges::lower_bound(table, onnx_op, {}, &Translation::onnx_op);
  return found != table.end() && found->onnx_op == onnx_op ? found : nullptr;
}

void Translate(const Translation& translation, OnnxNode& node) {
  node.op = std::string(translation.op);
  if (translation.adapt != nullptr) translation.adapt(node);
  if (!node.tensors.empty()) Unsupported("attribute " + node.tensors.begin()->first);
  if (!node.subgraphs.empty()) Unsupported("attribute " + node.subgraphs.begin()->first);
  if (!node.op.empty()) node.AddToGraph();
}

}  // namespace flatgrad::onnx_format

namespace flatgrad {

std::vector<std::string> SupportedOnnxOps() {
  using onnx_format::Translation;
  std::vector<std::string> names;
  for (const Translation& row : onnx_format::kStandard) names.emplace_back(row.onnx_op);
  for (const absl::string_view domain : {onnx_format::kMlDomain, onnx_format::kTrainingDomain}) {
    for (const Translation& row : onnx_format::TranslationsOf(domain)) {
      names.push_back(absl::StrCat(domain, ".", row.onnx_op));
    }
  }
  return names;
}

}  // namespace flatgrad
