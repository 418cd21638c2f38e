// The ops of kMicrosoftDomain that ONNX Runtime's quantiser writes. Most are an op on floats
// between dequantize and quantize, which a back end runs on the bytes themselves.
#include "io/models/onnx/rules/narrow_integers.h"
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

// The operand at `first`, which its scale and zero point follow.
Value Floats(const OnnxNode& node, size_t first) {
  return Apply("dequantize", {node[first], node[first + 1], Maybe(node, first + 2)});
}

// The result's scale is the operand at `scale`. Without a zero point, it has the dtype of `like`.
Value Rounded(const OnnxNode& node, Value floats, size_t scale, Value like) {
  return Apply("quantize",
               {floats, node[scale], node.Has(scale + 1) ? node[scale + 1] : Like(like, 0)});
}

Attrs TakeAll(OnnxNode& node) { return std::exchange(node.attrs, {}); }

template <Word kOp>
Value Unary(OnnxNode& node) {
  return Rounded(node, Apply(kOp.text, {Floats(node, 0)}, TakeAll(node)), 3, node[0]);
}

template <Word kOp>
Value Binary(OnnxNode& node) {
  return Rounded(node, Apply(kOp.text, {Floats(node, 0), Floats(node, 3)}), 6, node[0]);
}

// Applies a rule for images, whose channels may come last.
template <Value (*kRule)(OnnxNode&)>
Value InLayout(OnnxNode& node) {
  if (!node.Take("channels_last", 0).AsBool()) return kRule(node);
  node.inputs[0] = MoveAxis(node[0], -1, 1);
  return MoveAxis(kRule(node), 1, -1);
}

Value Conv(OnnxNode& node) { return Apply("quantized_conv", node.Operands({}), TakeAll(node)); }

// Before opset 13, a softmax runs over all the axes from `axis` on.
Value Softmax(OnnxNode& node) {
  if (node.TakeRequired("opset").AsInt() < 13) {
    node.Default("axis", 1);
    node.attrs.Set("through_last", true);
  }
  return Unary<"softmax">(node);
}

Value Join(OnnxNode& node) {
  Values pieces = {Floats(node, 2)};
  for (size_t first = 5; first < node.inputs.size(); first += 3)
    pieces.push_back(Floats(node, first));
  return Rounded(node, Concat(pieces, node.TakeRequired("axis").AsInt()), 0, node[2]);
}

Value Choose(OnnxNode& node) {
  return Rounded(node, Where(node[0], Floats(node, 1), Floats(node, 4)), 7, node[1]);
}

// The bias is in the units of the sums. Without the result's scale, it stays in floats.
Value Gemm(OnnxNode& node) {
  const auto factor = [&](size_t input, const char* flag) {
    return node.Take(flag, 0).AsBool() ? Transpose(node[input], {1, 0}) : node[input];
  };
  const Value a = factor(0, "transA");
  const Value b = factor(3, "transB");
  Value sums = Apply("matmul_integer", {a, b, Maybe(node, 2), Maybe(node, 5)});
  if (node.Has(6)) sums = sums + node[6];
  const Value scales = node.Take("alpha", 1.0).AsFloat() * node[1] * node[4];
  const Value floats = Cast(sums, kFloat32) * scales;
  return node.Has(7) ? Rounded(node, floats, 7, node[0]) : floats;
}

Value ScaledProduct(const Values& operands, Value scales, Value bias) {
  const Value floats = CastLike(Apply("matmul_integer", operands), scales) * scales;
  return bias ? floats + bias : floats;
}

Value IntegersToFloats(OnnxNode& node) {
  return ScaledProduct({node[0], node[1], Maybe(node, 4), Maybe(node, 5)}, node[2] * node[3],
                       Maybe(node, 6));
}

Value DynamicProduct(OnnxNode& node) {
  const Values a = node.ApplyAll("dynamic_quantize", {node[0]}, {}, 3);
  return ScaledProduct({a[0], node[1], a[2], Maybe(node, 3)}, a[1] * node[2], Maybe(node, 4));
}

Values Attention(OnnxNode& node) {
  const Value projected =
      ScaledProduct({node[0], node[1], Maybe(node, 6), Maybe(node, 7)}, node[3] * node[4], node[2]);
  node.inputs = {node[0], node[1], node[2], Maybe(node, 5), Maybe(node, 8)};
  return AttendToProjection(node, projected);
}

// Inputs 2 to 6 are bytes. Their five scales start at 8, and their zero points follow.
Values Embedding(OnnxNode& node) {
  Values all = node.inputs;
  all.resize(18, node.draft.Named(""));
  node.inputs.assign(all.begin(), all.begin() + 8);
  return EmbedAndNormalise(node, [&](size_t input, Value bytes) {
    return Apply("dequantize", {bytes, all[input + 6], all[input + 11]});
  });
}

// Its weights are transposed, with a scale and a zero point for each direction, or for each
// direction and column. The input and the state stay in floats.
void DynamicLstm(OnnxNode& node) {
  for (const size_t weight : {1, 2}) {
    const auto spread = [&](size_t input) {
      return Apply("reshape", {node[input]}, {{"shape", Ints{0, 1, -1}}, {"zero_copies", true}});
    };
    const Value scales = spread(6 + 2 * weight);
    const Value steps = CastLike(node[weight], scales) - CastLike(spread(7 + 2 * weight), scales);
    node.inputs[weight] = Transpose(steps * scales, {0, 2, 1});
  }
  node.inputs.resize(8);
}

constexpr OnnxRule kRules[] = {
    {"DequantizeLinear", "dequantize"},
    {"DynamicQuantizeLSTM", "lstm", DynamicLstm},
    {"DynamicQuantizeMatMul", DynamicProduct},
    {"MatMulIntegerToFloat", IntegersToFloats},
    {"QAttention", Attention},
    {"QEmbedLayerNormalization", Embedding},
    {"QGemm", Gemm},
    {"QLinearAdd", Binary<"add">},
    {"QLinearAveragePool", InLayout<Unary<"average_pool">>},
    {"QLinearConcat", Join},
    {"QLinearConv", InLayout<Conv>},
    {"QLinearGlobalAveragePool", InLayout<Unary<"global_average_pool">>},
    {"QLinearLeakyRelu", Unary<"leaky_relu">},
    {"QLinearMul", Binary<"multiply">},
    {"QLinearSigmoid", Unary<"sigmoid">},
    {"QLinearSoftmax", Softmax},
    {"QLinearWhere", Choose},
    {"QuantizeLinear", "quantize", [](OnnxNode& node) { QuantizeToNarrow(node); }},
};

}  // namespace

RuleTable QuantizedRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format
