// The standard's ops that are one of ours, but for their names and attributes.
#include <bit>

#include "base/random.h"
#include "io/models/onnx/rules/narrow_integers.h"
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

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
  node.draft.AddStored(node.outputs[0], LeafKind::kConstant, std::move(value));
}

// Element-wise ops.

void CastRule(OnnxNode& node) {
  RequireOpset<6>(node);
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

void Selu(OnnxNode& node) {
  if (node.opset >= 6) return;
  node.Default("alpha", 1.6732);
  node.Default("gamma", 1.0507);
}

// op(gate) * value.
void Gated(OnnxNode& node) {
  const Value value = node[1];
  node.Give({Apply(node.op, {node[0]}, std::exchange(node.attrs, {})) * value});
}

// Nearly every use has two operands, and is then the plain op.
void Variadic(OnnxNode& node) {
  if (node.inputs.size() != 2) node.op += "_n";
}

// Shapes and indexing.

void ReshapeRule(OnnxNode& node) {
  if (!node.Take("allowzero", false).AsBool()) node.attrs.Set("zero_copies", true);
}

void ConcatRule(OnnxNode& node) {
  node.attrs.Set("axis", node.opset < 4 ? node.Take("axis", 1) : node.TakeRequired("axis"));
}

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
  node.SetInput(1, node.Constant(value.Reshaped({}), "value"));
}

// Corners align at the whole size, also for a scale that gives a fractional one.
void Resize(OnnxNode& node) {
  if (node.opset < 11) node.op = "upsample";
  const Attr* mapping = node.attrs.Find("coordinate_transformation_mode");
  if (mapping != nullptr && *mapping == "align_corners") {
    node.attrs.Set("whole_sizes", true);
  }
}

void TfIdfVectorizer(OnnxNode& node) {
  if (node.attrs.Find("pool_strings") != nullptr) Unsupported("type string");
  node.SetInput(1, node.Constant(IntsTensor(node.TakeRequired("pool_int64s")), "pool"));
  node.SetInput(2, node.Constant(IntsTensor(node.TakeRequired("ngram_indexes")), "columns"));
  if (const auto weights = node.Take("weights")) {
    node.SetInput(3, node.Constant(FloatsTensor(*weights), "weights"));
  }
}

// Reductions and layers.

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

// PyTorch's pools count no cell that ceil_mode adds, and their exports depend on that. They have
// no dilations, so those follow the standard, which counts every cell.
void AveragePool(OnnxNode& node) {
  const Attr* dilations = node.attrs.Find("dilations");
  if (dilations != nullptr &&
      std::ranges::any_of(dilations->AsInts(), [](auto d) { return d > 1; }))
    node.attrs.Set("count_overhang", true);
}

void Blocks(OnnxNode& node) { node.Rename("blocksize", "block_size"); }

void Attention(OnnxNode& node) {
  node.Rename("is_causal", "causal");
  if (node.opset < 24) node.attrs.Set("pad_one_column", false);  // Until then, a mask broadcasts.
  node.RenameType("softmax_precision", "softmax_precision");
}

// The two subgraphs change the scores and the weights, in float32 at the least.
Value FlexAttention(OnnxNode& node) {
  const int64_t precision = node.Take("softmax_precision", 0).AsInt();
  if (node.subgraphs.empty()) {
    if (precision != 0) node.attrs.Set("softmax_precision", DTypeOf(precision));
    return Apply("multi_head_attention", node.Operands(3), std::exchange(node.attrs, {}));
  }
  const Value heads = SizeAt(node[0], 1);
  const Value shared = Arange(heads) / (heads / SizeAt(node[1], 1));
  const auto for_each_head = [&](Value x) { return Apply("gather", {x, shared}, {{"axis", 1}}); };
  const auto modified = [&](const char* attr, Value x) {
    if (!node.subgraphs.contains(attr)) return x;
    const Values results = node.TakeSubgraph(attr, 1).read({x});
    Require(results.size() == 1, attr, " has ", results.size(), " outputs, but must have 1");
    return results[0];
  };
  const std::optional<Attr> scale = node.Take("scale");
  Value scores = MatMul(node[0], for_each_head(node[1]), false, true);
  scores = precision != 0
               ? Cast(scores, DTypeOf(precision))
               : CastLike(scores, node[0] + node.Constant(Tensor::Zeros({kFloat32, {1}})));
  scores = scale ? scores * scale->AsFloat() : scores / Sqrt(CastLike(SizeAt(node[0], 3), scores));
  const Value weights = Apply("softmax", {modified("score_mod", scores)}, {{"axis", -1}});
  return CastLike(MatMul(modified("prob_mod", weights), for_each_head(node[2])), node[2]);
}

void Quantize(OnnxNode& node) {
  node.RenameType("precision", "precision");
  node.Take("saturate");  // For 8-bit floats only.
  if (!QuantizeToNarrow(node)) node.RenameType("output_dtype", "dtype");
}

void Dequantize(OnnxNode& node) {
  node.RenameType("output_dtype", "dtype");
  StateNarrowRange(node);
}

void RoiAlign(OnnxNode& node) {
  if (node.opset < 16) node.Default("coordinate_transformation_mode", "output_half_pixel");
}

void Dft(OnnxNode& node) {
  if (node.opset < 20) node.Default("axis", 1);
}

void Window(OnnxNode& node) { node.RenameType("output_datatype", "dtype"); }

void HammingWindow(OnnxNode& node) {
  Window(node);
  if (node.opset < 29) return;
  node.Default("alpha", 0.54);
  node.Default("beta", 0.46);
}

void Typed(OnnxNode& node) { node.RenameType("dtype", "dtype"); }

// Random ops. Each node draws its own stream from the graph's one key.

void AddKey(OnnxNode& node, size_t index) {
  const std::optional<Attr> seed = node.Take("seed");
  const uint64_t stream =
      seed ? std::bit_cast<uint64_t>(seed->AsFloat()) : RandomKey(0, node.outputs[0].name());
  // 53 bits, which JSON holds exactly.
  node.attrs.Set("seed", static_cast<int64_t>(RandomBits(stream, 0) >> 11));
  node.SetInput(index, node.draft.RandomKey());
}

void Random(OnnxNode& node) {
  Typed(node);
  AddKey(node, 1);
}

void Dropout(OnnxNode& node) {
  RequireOpset<7>(node);
  if (node.Has(2)) return AddKey(node, 3);
  node.Take("seed");  // Nothing is drawn in inference.
  if (node.opset < 10 && node.outputs.size() == 2 && node.Has(0)) {
    // The mask had the data's type.
    node.AddNode("ones_like", {node[0]}, {node.outputs[1]});
    node.outputs.pop_back();
  }
}

constexpr OnnxRule kRules[] = {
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
    {"AveragePool", "average_pool", AveragePool},
    {"Bernoulli", "bernoulli", Random},
    {"BitCast", "bitcast", CastRule},
    {"BitShift", "shift_bits", BitShift},
    {"BitwiseAnd", "bitwise_and"},
    {"BitwiseNot", "toggle_bits"},
    {"BitwiseOr", "bitwise_or"},
    {"BitwiseXor", "bitwise_xor"},
    {"BlackmanWindow", "blackman_window", Window},
    {"Cast", "cast", CastRule},
    {"CastLike", "cast_like", CastRule},
    {"CausalConvWithState", "causal_conv"},
    {"Ceil", "ceil"},
    {"Celu", "celu"},
    {"CenterCropPad", "center_crop_pad"},
    {"Clip", "clip"},
    {"Col2Im", "col2im"},
    {"Compress", "compress"},
    {"Concat", "concat", ConcatRule},
    {"Constant", "", Constant},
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
    {"DequantizeLinear", "dequantize", Dequantize},
    {"DequantizePacked", "dequantize_gguf",
     [](OnnxNode& node) { node.RenameType("output_dtype", "dtype"); }},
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
    {"Expm1", "expm1"},
    {"EyeLike", "eye_like", Typed},
    {"Flatten", "flatten"},
    {"Floor", "floor"},
    {"GRU", "gru", RequireOpset<7>},
    {"Gather", "gather"},
    {"GatherElements", "gather_elements"},
    {"GatherND", "gather_nd"},
    {"GeGLU", "gelu", Gated},
    {"Gelu", "gelu"},
    {"Gemm", "gemm", AdaptTransposes},
    {"GlobalAveragePool", "global_average_pool"},
    {"GlobalLpPool", "global_lp_pool"},
    {"GlobalMaxPool", "global_max_pool"},
    {"Greater", "greater"},
    {"GreaterOrEqual", "greater_equal"},
    {"GridSample", "grid_sample", AdaptGridSample},
    {"GroupedMatMul", "grouped_matmul", AdaptTransposes},
    {"HammingWindow", "hamming_window", HammingWindow},
    {"HannWindow", "hann_window", Window},
    {"HardSigmoid", "hardsigmoid"},
    {"HardSwish", "hardswish"},
    {"Hardmax", "hardmax", Softmax},
    {"IsInf", "isinf", IsInf},
    {"IsNaN", "isnan"},
    {"LSTM", "lstm", RequireOpset<7>},
    {"LeakyRelu", "leaky_relu"},
    {"Less", "less"},
    {"LessOrEqual", "less_equal"},
    {"LinearAttention", "", AdaptLinearAttention},
    {"Log", "log"},
    {"Log1p", "log1p"},
    {"LogCumSumExp", "logcumsumexp"},
    {"LogSoftmax", "log_softmax", Softmax},
    {"LpPool", "lp_pool"},
    {"MatMul", "matmul"},
    {"MatMulInteger", "matmul_integer"},
    {"Max", "maximum", Variadic},
    {"MaxPool", "max_pool"},
    {"MaxRoiPool", "max_roi_pool"},
    {"MaxUnpool", "max_unpool"},
    {"Mean", "mean_n"},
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
    {"Or", "boolean_or"},
    {"PRelu", "prelu", RequireOpset<7>},
    {"Pack", "pack_codes", [](OnnxNode& node) { node.RenameType("output_type", "dtype"); }},
    {"Pad", "pad", RequireOpset<2>},
    {"Pow", "raise"},
    {"QLinearConv", "quantized_conv"},
    {"QLinearMatMul", "quantized_matmul"},
    {"QuantizeLinear", "quantize", Quantize},
    {"RNN", "rnn", RequireOpset<7>},
    {"RandomNormal RandomNormalLike", "random_normal", Random},
    {"RandomUniform RandomUniformLike", "random_uniform", Random},
    {"Range", "range", TakeStashType},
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
    {"Reshape", "reshape", ReshapeRule},
    {"Resize", "resize", Resize},
    {"ReverseSequence", "reverse_sequence"},
    {"RoiAlign", "roi_align", RoiAlign},
    {"RotaryEmbedding", "rotary_embedding"},
    {"Round", "round"},
    {"STFT", "stft"},
    {"Scatter ScatterElements", "scatter_elements"},
    {"ScatterND", "scatter_nd"},
    {"Selu", "selu", Selu},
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
    {"Sqrt", "sqrt"},
    {"Squeeze", "squeeze"},
    {"Sub", "subtract"},
    {"Sum", "sum_n", [](OnnxNode& node) { node.op = node.inputs.size() == 2 ? "add" : "sum_n"; }},
    {"SwiGLU", "swish", Gated},
    {"Swish", "swish"},
    {"Tan", "tan"},
    {"Tanh", "tanh"},
    {"TensorScatter", "tensor_scatter"},
    {"TfIdfVectorizer", "tf_idf", TfIdfVectorizer},
    {"ThresholdedRelu", "thresholdedrelu", ThresholdedRelu},
    {"Tile", "tile", RequireOpset<6>},
    {"TopK", "top_k"},
    {"Transpose", "transpose", [](OnnxNode& node) { node.Rename("perm", "permutation"); }},
    {"Trilu", "trilu"},
    {"Unique", "unique"},
    {"Unpack", "unpack_codes"},
    {"Unsqueeze", "expand_dims"},
    {"Upsample", "upsample", RequireOpset<7>},
    {"Where", "where"},
    {"Xor", "boolean_xor"},
};

constexpr OnnxRule kPreviewRules[] = {{"FlexAttention", FlexAttention}};

// The rows follow the definitions up to this opset.
int64_t NewestOpset(absl::string_view domain) {
  return domain == kMlDomain ? 5 : domain.empty() ? kNewestOpset : 1;
}

}  // namespace

// Any number but 0 turns one on.
void AdaptTransposes(OnnxNode& node) {
  if (node.Take("transA", 0).AsInt() != 0) node.attrs.Set("transpose_a", 1);
  if (node.Take("transB", 0).AsInt() != 0) node.attrs.Set("transpose_b", 1);
}

// Before opset 20, the modes were "bilinear" and "bicubic".
void AdaptGridSample(OnnxNode& node) {
  const std::string mode = node.Take("mode", "linear").AsString();
  node.attrs.Set("mode", mode.starts_with("bi") ? mode.substr(2) : mode);
}

const Rulebook<OnnxRule>& OnnxRules() {
  static const auto* const kBook = [] {
    auto* book = new Rulebook<OnnxRule>;
    for (const RuleTable table :
         {RuleTable(kRules), ControlFlowRules(), NormRules(), RetiredRules(), SequenceRules()}) {
      book->Add("", table);
    }
    for (const RuleTable table : {MlRules(), TreeRules()}) book->Add(kMlDomain, table);
    for (const RuleTable table :
         {BlockRules(), HybridRules(), OptimisedRules(), QuantizedRules(), TransformerRules()}) {
      book->Add(kMicrosoftDomain, table);
    }
    book->Add(kPreviewDomain, kPreviewRules);
    book->Add(kTrainingDomain, TrainingRules());
    return book;
  }();
  return *kBook;
}

void Prepare(absl::string_view domain, OnnxNode& node) {
  if (node.opset > NewestOpset(domain)) {
    Unsupported("opset ", node.opset, "; export with opset ", NewestOpset(domain), " or less");
  }
  CheckNarrowInputs(node);
  if (const Attr* padding = node.attrs.Find("auto_pad"); padding != nullptr && *padding == "") {
    node.Take("auto_pad");  // Early exporters' way to say NOTSET.
  }
  if (!domain.empty() || node.opset >= 7) return;
  node.Take("consumed_inputs");  // It lets an engine work in place.
  // An op broadcast only if told to, and then perhaps from another axis than NumPy.
  if (node.Take("broadcast") && node.attrs.Find("axis") != nullptr) RequireOpset<7>(node);
}

}  // namespace flatgrad::importers::onnx_format
