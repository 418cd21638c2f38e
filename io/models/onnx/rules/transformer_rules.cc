// The ops of kMicrosoftDomain that ONNX Runtime's optimiser and its builder of language models put
// in transformers.
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

constexpr double kNormEpsilon = 1e-12;  // The default of these ops.

void RequireAtMost(OnnxNode& node, size_t inputs, size_t outputs) {
  for (size_t index = inputs; index < node.inputs.size(); ++index) {
    if (node.Has(index)) Unsupported("input ", index);
  }
  for (size_t index = outputs; index < node.outputs.size(); ++index) {
    if (node.outputs[index]) Unsupported("output ", index);
  }
  node.inputs.resize(std::min(inputs, node.inputs.size()));
  node.outputs.resize(std::min(outputs, node.outputs.size()));
}

// For attributes that files state even if they turn nothing on.
void RequireOff(OnnxNode& node, std::initializer_list<const char*> attrs) {
  for (const char* attr : attrs) {
    if (node.Take(attr, 0).AsInt() > 0) Unsupported("attribute ", attr);
  }
}

Value PlusOptional(Value x, const OnnxNode& node, size_t input) {
  return node.Has(input) ? x + node[input] : x;
}

void GroupQueryAttention(OnnxNode& node) {
  RequireAtMost(node, 11, 3);
  RequireOff(node, {"smooth_softmax", "qk_output", "sliding_window_cache", "kv_cache_bit_width"});
  for (const char* attr : {"k_quant_type", "v_quant_type"}) {
    if (node.Take(attr, "NONE").AsString() != "NONE") Unsupported("attribute ", attr);
  }
  node.Take("qk_norm_epsilon");  // For inputs that it has not.
}

void RenameAttention(OnnxNode& node) {
  node.Rename("unidirectional", "causal");
  node.Rename("mask_filter_value", "padding_score");
}

void MultiHeadAttention(OnnxNode& node) {
  RequireAtMost(node, 8, 3);
  if (!node.Has(1) || !node.Has(2)) Unsupported("packed keys and values");
  RenameAttention(node);
}

Values Attention(OnnxNode& node) {
  return AttendToProjection(node, PlusOptional(MatMul(node[0], node[1]), node, 2));
}

void RotaryEmbedding(OnnxNode& node) {
  RequireOff(node, {"is_packed_batching"});
  if (node.Take("scale", 1.0).AsFloat() != 1) Unsupported("attribute scale");
  node.inputs = {node[0], node[2], node[3], node[1]};
}

// The fourth output is what is normalised.
template <bool kCentred>
void SkipNorm(OnnxNode& node) {
  const Value sum = PlusOptional(node[0], node, kCentred ? 4 : 3) + node[1];
  node.Define(3, sum);
  node.outputs.resize(std::min<size_t>(node.outputs.size(), 3));
  node.inputs = kCentred ? Values{sum, node[2], Maybe(node, 3)} : Values{sum, node[2]};
  RequireAtMost(node, 3, 1);
  node.Default("epsilon", kNormEpsilon);
}

Values EmbedLayerNorm(OnnxNode& node) {
  return EmbedAndNormalise(node, [](size_t /*input*/, Value floats) { return floats; });
}

template <Word kApproximation>
Value BiasGelu(OnnxNode& node) {
  return Apply("gelu", {PlusOptional(node[0], node, 1)}, {{"approximate", kApproximation.text}});
}

Value QuickGelu(OnnxNode& node) {
  return node[0] * Apply("sigmoid", {node.Take("alpha", 1.702).AsFloat() * node[0]});
}

Value FusedMatMul(OnnxNode& node) {
  RequireOff(node, {"transBatchA", "transBatchB"});
  const Value product =
      MatMul(node[0], node[1], node.Take("transA", 0).AsBool(), node.Take("transB", 0).AsBool());
  return product * node.Take("alpha", 1.0).AsFloat();
}

constexpr OnnxRule kRules[] = {
    {"Attention", Attention},
    {"BiasGelu Gelu", BiasGelu<"none">},
    {"EmbedLayerNormalization", EmbedLayerNorm},
    {"FastGelu", BiasGelu<"tanh">},
    {"FusedMatMul", FusedMatMul},
    {"GroupQueryAttention", "grouped_query_attention", GroupQueryAttention},
    {"MultiHeadAttention", "padded_attention", MultiHeadAttention},
    {"QuickGelu", QuickGelu},
    {"RotaryEmbedding", "rotary_embedding", RotaryEmbedding},
    {"SkipLayerNormalization", "layer_norm", SkipNorm<true>},
    {"SkipSimplifiedLayerNormalization", "rms_norm", SkipNorm<false>},
};

}  // namespace

// It stacks the keys and values of its cache.
Values AttendToProjection(OnnxNode& node, Value projected) {
  RequireAtMost(node, 6, 2);
  RequireOff(node, {"do_rotary", "past_present_share_buffer", "rotary_embedding_dim"});
  RenameAttention(node);
  Attrs cut = {{"axis", -1}};
  if (std::optional<Attr> sizes = node.Take("qkv_hidden_sizes")) cut.Set("sizes", *sizes);
  const Values x = node.ApplyAll("split", {projected}, cut, 3);
  const auto past = [&](int64_t which) {
    return node.Has(4) ? Apply("gather", {node[4], node.IntConstant(which)}) : Maybe(node, 4);
  };
  const Values results = node.ApplyAll(
      "padded_attention",
      {x[0], x[1], x[2], node.draft.Named(""), Maybe(node, 3), Maybe(node, 5), past(0), past(1)},
      std::exchange(node.attrs, {}), 3);
  return {results[0], Apply("stack", {results[1], results[2]})};
}

// The second output is each sample's count of real tokens.
Values EmbedAndNormalise(OnnxNode& node, absl::FunctionRef<Value(size_t, Value)> decode) {
  node.Take("mask_index_type");
  const Value positions = node.Has(8) ? node[8] : Arange(SizeAt(node[0], 1));
  const auto rows = [&](size_t table, Value ids) {
    return decode(table, Apply("gather", {node[table], ids}));
  };
  Value sum = rows(2, node[0]) + rows(3, positions);
  if (node.Has(1)) sum = sum + rows(4, node[1]);
  const Value real = node.Has(7) ? CastLike(node[7] == 1, node[0]) : node[0] * 0;
  return {Apply("layer_norm", {sum, decode(5, node[5]), decode(6, node[6])},
                {{"epsilon", node.Take("epsilon", kNormEpsilon)}}),
          Cast(Apply("reduce_sum", {real}, {{"axes", Ints{1}}}), kInt32), sum};
}

RuleTable TransformerRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format
