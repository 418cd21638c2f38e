// The ops of kMicrosoftDomain in language models whose layers are recurrent, or choose experts.
#include <cmath>

#include "base/one_of.h"
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

void CausalConv(OnnxNode& node) {
  RequireAtMost(node, 4, 2);
  RequireOff(node,
             {"channels_last", "input_channel_offset", "input_channels", "state_channels_last",
              "state_length", "state_update_capacity", "state_window"});
  if (node.Take("ndim", 1).AsInt() != 1) Unsupported("attribute ndim");
}

void LinearAttention(OnnxNode& node) {
  RequireOff(node, {"state_window"});
  AdaptLinearAttention(node);
}

Values LinearAttentionGate(OnnxNode& node) {
  const Value decay = CastLike(node[2] * Apply("softplus", {node[0] + node[1]}), node[0]);
  return {decay, Apply("sigmoid", {node[node.outputs.size() > 1 ? 3 : 0]})};
}

Value GatedRmsNorm(OnnxNode& node) {
  const std::string activation = node.Take("activation", "silu").AsString();
  if (!IsOneOf(activation, {"silu", "swish", "sigmoid"})) Unsupported("activation ", activation);
  return NormalisedRuns(node[0], node[1], node.Take("epsilon", 1e-5)) *
         Apply(activation == "sigmoid" ? "sigmoid" : "swish", {node[2]});
}

Value GatedAdd(OnnxNode& node) {
  RequireAtMost(node, 3, 1);
  return node[0] + node[1] * node[2];
}

// `product` applies the chosen experts' layer whose weights are that input.
Value ExpertActivation(OnnxNode& node, absl::FunctionRef<Value(size_t)> product) {
  const std::string activation = node.Take("activation_type", "relu").AsString();
  const int64_t fusion = node.Take("swiglu_fusion", 0).AsInt();
  const double alpha = node.Take("activation_alpha", 1.0).AsFloat();
  const double beta = node.Take("activation_beta", 0.0).AsFloat();
  const double limit = node.Take("swiglu_limit", HUGE_VAL).AsFloat();
  const Value first = product(2);
  if (IsOneOf(activation, {"relu", "gelu", "silu", "identity"})) {
    const Value y = Apply(activation == "silu" ? "swish" : activation, {first},
                          activation == "gelu" ? Attrs{{"approximate", "tanh"}} : Attrs());
    return node.Has(6) ? y * product(6) : y;
  }
  if (activation != "swiglu") Unsupported("activation ", activation);
  Require(fusion >= 0 && fusion <= 2, "swiglu_fusion is ", fusion, ", but must be 0, 1 or 2");
  const auto alternate = [&](int64_t start) {
    return Apply("slice", {first},
                 {{"starts", start}, {"ends", INT64_MAX}, {"axes", -1}, {"steps", 2}});
  };
  const Values halves = fusion == 0   ? Values{first, product(6)}
                        : fusion == 1 ? Values{alternate(0), alternate(1)}
                                      : SplitEvenly(first, -1, 2);
  return Apply("swish", {Clip(halves[0], -HUGE_VAL, limit)}, {{"alpha", alpha}}) *
         (Clip(halves[1], -limit, limit) + beta);
}

// Each token goes through the k experts with the highest scores, weighted by their softmax.
Value Experts(OnnxNode& node) {
  RequireAtMost(node, 8, 1);
  RequireOff(node, {"use_sparse_mixer", "swiglu_limit_after_activation"});
  const Values chosen = node.ApplyAll("top_k", {Apply("softmax", {node[1]}, {{"axis", -1}})},
                                      {{"k", node.Take("k", 1)}}, 2);
  Value shares = chosen[0];
  if (node.Take("normalize_routing_weights", 0).AsBool())
    shares = shares / Apply("reduce_sum", {shares}, {{"axes", 1}, {"keep_dims", true}});
  const auto layer = [&](Value x, size_t weights, Value experts) {
    return Apply("grouped_matmul",
                 {AsRows(x, SizeAt(x, -1)), node[weights], experts, Maybe(node, weights + 1)},
                 {{"transpose_b", true}});
  };
  const Value hidden =
      ExpertActivation(node, [&](size_t weights) { return layer(node[0], weights, chosen[1]); });
  const Value results = layer(hidden, 4, Reshape(chosen[1], {-1, 1}));
  const Value by_token =
      Apply("reshape", {results, Concat({ShapeOf(shares), AsList(SizeAt(results, 2))}, 0)});
  return ReshapeLike(Apply("reduce_sum", {by_token * ExpandDims(shares, 2)}, {{"axes", 1}}),
                     node[0]);
}

constexpr OnnxRule kRules[] = {
    {"CausalConvWithState", "causal_conv", CausalConv},
    {"GatedAdd", GatedAdd},
    {"GatedRMSNorm", GatedRmsNorm},
    {"LinearAttention", "", LinearAttention},
    {"LinearAttentionGate", LinearAttentionGate},
    {"MoE", Experts},
};

}  // namespace

// The state keeps its own dtype, which may be wider than that of the tokens.
void AdaptLinearAttention(OnnxNode& node) {
  node.Take("chunk_size");  // A hint for speed.
  const Value q = node[0];
  Values results = node.ApplyAll("linear_attention", node.inputs, std::exchange(node.attrs, {}),
                                 std::clamp<size_t>(node.outputs.size(), 2, 3));
  for (size_t index = 0; index < results.size(); ++index)
    results[index] = CastLike(results[index], index > 0 && node.Has(3) ? node[3] : q);
  node.Give(results);
}

RuleTable HybridRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format
