// The ops of kMicrosoftDomain that ONNX Runtime's optimiser and its builder of language models put
// in transformers.
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

constexpr double kNormEpsilon = 1e-12;  // The default of these ops.

// Inputs 14 and 15 scale an RMS norm of each head of q and of k.
void NormaliseHeads(OnnxNode& node) {
  const Attr shared = node.Take("qk_norm_epsilon", 1e-6);
  const Attr epsilons[] = {node.Take("q_norm_epsilon", shared),
                           node.Take("k_norm_epsilon", shared)};
  if (!node.Has(14)) return;
  if (!node.Has(1)) Unsupported("norms of packed queries and keys");
  for (const size_t input : {0, 1}) {
    node.inputs[input] = NormalisedRuns(node[input], node[14 + input], epsilons[input]);
    node.inputs[14 + input] = node.draft.Named("");
  }
}

void GroupQueryAttention(OnnxNode& node) {
  NormaliseHeads(node);
  RequireAtMost(node, 11, 3);
  RequireOff(node, {"smooth_softmax", "qk_output", "kv_cache_bit_width"});
  for (const char* attr : {"k_quant_type", "v_quant_type"}) {
    if (node.Take(attr, "NONE").AsString() != "NONE") Unsupported("attribute ", attr);
  }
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

// A token has three positions, and each angle follows one of them: in three sections, or by turns
// for as long as the second and third sections last.
void MultimodalRotary(OnnxNode& node) {
  const Ints sections = node.TakeRequired("mrope_section").AsInts();
  Require(sections.size() == 3, "mrope_section is ", ToString(sections), ", but needs 3 numbers");
  CheckShape(sections);
  const bool by_turns = node.Take("mrope_layout", 0).AsBool();
  RotaryEmbedding(node);
  const Value angle = Arange(SizeAt(node[1], 1));
  const auto below = [&](int64_t end) { return angle < static_cast<double>(end); };
  const auto turn = [&](int which) {
    return Apply("boolean_and",
                 {Apply("floormod", {angle, Like(angle, 3)}) == which, below(3 * sections[which])});
  };
  for (const size_t cache : {1, 2}) {
    const auto at = [&](int64_t which) {
      return Apply("gather", {node[cache], Apply("gather", {node[3], node.IntConstant(which)})});
    };
    node.inputs[cache] = by_turns ? Where(turn(1), at(1), Where(turn(2), at(2), at(0)))
                                  : Where(below(sections[0]), at(0),
                                          Where(below(sections[0] + sections[1]), at(1), at(2)));
  }
  node.inputs.pop_back();
}

// T5's bias for each distance from a query to a key. Half of the buckets hold one distance each,
// and the rest grow geometrically. If keys ahead count too, they have as many buckets again. The
// table's elements lie head by head, though its shape says otherwise.
Value RelativePositionBias(OnnxNode& node) {
  const bool both_ways = node.Take("is_bidirectional", 0).AsBool();
  const auto positions = [&](size_t input) { return Arange(Reshape(node[input], {})); };
  const Value behind = ExpandDims(positions(1), 1) - positions(2);
  const Value all = SizeAt(node[0], 0);
  const Value buckets = both_ways ? all / Like(all, 2) : all;
  const Value exact = Cast(buckets / Like(all, 2), kFloat64);
  const Value distance =
      Cast(both_ways ? Abs(behind) : Where(behind < 0, Like(all, 0), behind), kFloat64);
  const auto growth = [&](Value x) { return Apply("log", {x / exact}); };
  const Value share =
      growth(distance) / growth(node.Number(node.TakeRequired("max_distance").AsFloat()));
  // A distance on the edge of two buckets belongs to the higher one, however the logarithms round.
  const Value far = exact + share * (CastLike(buckets, exact) - exact) + 1e-9;
  Value bucket = Cast(Where(Apply("less", {distance, exact}), distance, far), kInt64);
  bucket = Apply("minimum", {bucket, buckets + -1.0});
  if (both_ways) bucket = Where(behind < 0, bucket + buckets, bucket);
  return ExpandDims(Apply("gather", {AsRows(node[0], all), bucket}, {{"axis", 1}}), 0);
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

constexpr OnnxRule kRules[] = {
    {"Attention", Attention},
    {"BiasGelu Gelu", BiasGelu<"none">},
    {"EmbedLayerNormalization", EmbedLayerNorm},
    {"FastGelu", BiasGelu<"tanh">},
    {"GroupQueryAttention", "grouped_query_attention", GroupQueryAttention},
    {"MRotaryEmbedding", "rotary_embedding", MultimodalRotary},
    {"MultiHeadAttention", "padded_attention", MultiHeadAttention},
    {"QuickGelu", QuickGelu},
    {"RelativePositionBias", RelativePositionBias},
    {"RotaryEmbedding", "rotary_embedding", RotaryEmbedding},
    {"SkipLayerNormalization", "layer_norm", SkipNorm<true>},
    {"SkipSimplifiedLayerNormalization", "rms_norm", SkipNorm<false>},
};

}  // namespace

Value NormalisedRuns(Value x, Value scale, Attr epsilon) {
  const Value runs = AsRows(x, SizeAt(scale, 0));
  return ReshapeLike(Apply("rms_norm", {runs, scale}, {{"epsilon", std::move(epsilon)}}), x);
}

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
