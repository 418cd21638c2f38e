// Layers that carry a state of fixed size from one part of a sequence to the next.
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/delta_rule.h"

namespace flatgrad::ops {
namespace {

using primitives::DeltaRule;

Exprs CausalConv(const Call& call) {
  const Expr x = call[0];
  const Expr w = call[1];
  Require(x.rank() == 3 && w.rank() == 3 && w.dim(0) == x.dim(1) && w.dim(1) == 1 && w.dim(2) > 0,
          "expected x [batch, channels, length] and w [channels, 1, taps], but there are ",
          ToString(x), " and ", ToString(w));
  const int64_t dilation = call.Int("dilation");
  Require(dilation > 0 && dilation <= kMaxElements / w.dim(2), "dilation is ", dilation,
          ", but must be positive, and the taps may span 2^48 positions at most");
  const int64_t history = (w.dim(2) - 1) * dilation;
  const Shape state = {x.dim(0), x.dim(1), history};
  CheckShape(state);
  Require(!call[3] || call[3].shape() == state, "past_state must be ", ToString(state), ", but is ",
          call[3] ? ToString(call[3]) : "");
  const bool activates = call.Choice("activation", {"none", "silu", "swish"}) != 0;
  const Expr all = Concat({call[3] ? call[3] : FullAlong(x, 2, history, 0), x}, 2);
  const Expr present = Slice(all, 2, x.dim(2), history);
  if (x.size() == 0) return {x, present};
  Attrs attrs = {{"group", x.dim(1)}, {"dilations", dilation}};
  if (!call[3]) attrs.Set("pads", Ints{history, 0});
  const Expr y = Apply("conv", {call[3] ? all : x, w, call[2]}, attrs);
  return {activates ? Apply("swish", {y}) : y, present};
}

// The operands are DeltaRule's. The third result holds the state after each token.
Exprs TokenByToken(const Call& call) {
  Expr state = call[DeltaRule::kState];
  Exprs y;
  Exprs states;
  for (int64_t token = 0; token < call[0].dim(1); ++token) {
    const auto at = [&](int input) { return Slice(call[input], 1, token, 1); };
    const Expr key = at(DeltaRule::kK);
    state = state * SwapAxes(at(DeltaRule::kGates), 1, 2);
    Expr error = at(DeltaRule::kV);
    if (call.Bool("corrects")) error = error - MatMul(key, state);
    state = state + SwapAxes(key, 1, 2) * (at(DeltaRule::kRates) * error);
    states.push_back(ExpandDims(state, 1));
    y.push_back(MatMul(at(DeltaRule::kQ), states.back()));
  }
  if (call.output_count() < 3) return {Concat(y, 1), state};
  return {Concat(y, 1), state, Concat(states, 1)};
}

// Nothing where the back end lacks it, or all states are wanted.
Exprs Recur(const Call& call) {
  const DeltaRule rule = {{call.Bool("corrects")}};
  return call.output_count() < 3 && Supports(rule, call[0]) ? Emit(rule, call.inputs()) : Exprs();
}

Exprs FastRule(const Call& call) {
  Exprs results = Recur(call);
  if (!results.empty()) results.pop_back();
  return results;
}

Exprs FastRuleBp(const Backward& b) {
  const Exprs forward = Recur(b);
  if (forward.empty()) return {};
  Exprs inputs(b.inputs().begin(), b.inputs().end());
  inputs.insert(inputs.end(), {forward[2], b.upstream(0), b.upstream(1)});
  return Emit(primitives::DeltaRuleBp{{b.Bool("corrects")}}, inputs);
}

struct Heads {
  int64_t batch, tokens;
  int64_t states;   // How many heads have a state.
  int64_t queries;  // For each of those.
  int64_t depth, width;

  // [batch, tokens, count * size] as [batch * states, tokens, size], for a count that divides that
  // of the states.
  Expr Spread(Expr x, int64_t count) const {
    const int64_t size = x.dim(2) / count;
    const Expr apart = Transpose(Reshape(x, {batch, tokens, count, 1, size}), {0, 2, 3, 1, 4});
    return Reshape(BroadcastTo(apart, {batch, count, states / count, tokens, size}),
                   {batch * states, tokens, size});
  }
};

Heads HeadsOf(const Call& call) {
  const Expr q = call[0];
  for (const Expr x : {q, call[1], call[2], call[4], call[5]}) {
    Require(!x || (x.rank() == 3 && x.dim(0) == q.dim(0) && x.dim(1) == q.dim(1)),
            "all but the state must be [batch, tokens, size], but there are ", ToString(q), " and ",
            x ? ToString(x) : "");
  }
  const int64_t queries = call.Int("q_num_heads");
  const int64_t keys = call.Int("kv_num_heads");
  const int64_t states = call.Int("v_num_heads") == 0 ? keys : call.Int("v_num_heads");
  Require(queries > 0 && keys > 0 && states > 0 && q.dim(2) > 0 && q.dim(2) % queries == 0 &&
              call[2].dim(2) > 0 && call[2].dim(2) % states == 0 &&
              (queries % states == 0 || states % queries == 0),
          "q is ", ToString(q), " and v ", ToString(call[2]), ", which cannot hold ", queries,
          " and ", states, " heads, of which one count must divide the other");
  const int64_t depth = q.dim(2) / queries;
  Require(call[1].dim(2) > 0 && call[1].dim(2) % depth == 0 &&
              keys % (call[1].dim(2) / depth) == 0 && states % keys == 0,
          "k is ", ToString(call[1]), ", but must hold heads of ", depth,
          " elements, whose count divides the ", states, " of v");
  return {q.dim(0), q.dim(1),
          states,   std::max<int64_t>(queries / states, 1),
          depth,    call[2].dim(2) / states};
}

Exprs LinearAttention(const Call& call) {
  const Heads n = HeadsOf(call);
  const Expr q = call[0];
  const Expr decay = call[4];
  const Expr beta = call[5];
  const int rule = call.Choice("update_rule", {"linear", "gated", "delta", "gated_delta"});
  const bool decays = rule % 2 == 1;
  const bool corrects = rule >= 2;
  Require(decays == static_cast<bool>(decay) && corrects == static_cast<bool>(beta), "update_rule ",
          Quoted(call.String("update_rule")), " takes ", decays ? "a" : "no", " decay and ",
          corrects ? "a" : "no", " beta");
  Require(!decay || decay.dim(2) == n.states || decay.dim(2) == n.states * n.depth,
          "decay must have a number for each of ", n.states, " heads, or ", n.depth, " for each");
  Require(!beta || beta.dim(2) == n.states || beta.dim(2) == 1,
          "beta must have a number for each of ", n.states, " heads, or one for all");
  const Shape state = {n.batch, n.states, n.depth, n.width};
  const Shape states = {n.batch, n.tokens, n.states, n.depth, n.width};
  const Shape y = {n.batch, n.tokens, n.states * n.queries * n.width};
  CheckShape(states);
  const Expr first = call[3] ? call[3] : Full(q, {q.dtype(), state}, 0);
  Require(first.shape() == state, "past_state must be ", ToString(state), ", but is ",
          ToString(first));
  if (q.size() == 0) return {Full(q, {q.dtype(), y}, 0), first, Full(q, {q.dtype(), states}, 0)};

  const int64_t heads = n.batch * n.states;
  const Expr ones = Full(q, {q.dtype(), {heads, n.tokens, 1}}, 1);
  const double scale =
      call.Float("scale") != 0 ? call.Float("scale") : 1 / std::sqrt(static_cast<double>(n.depth));
  Exprs results = ApplyAll(
      "delta_rule",
      {Reshape(n.Spread(q * scale, call.Int("q_num_heads") / n.queries),
               {heads, n.tokens, n.queries, n.depth}),
       n.Spread(call[1], call[1].dim(2) / n.depth), n.Spread(call[2], n.states),
       BroadcastTo(decay ? n.Spread(Exp(decay), n.states) : ones, {heads, n.tokens, n.depth}),
       beta ? n.Spread(beta, beta.dim(2)) : ones, Reshape(first, {heads, n.depth, n.width})},
      {{"corrects", corrects}}, std::max(call.output_count(), 2));
  const auto by_token = [&](Expr x, const Shape& shape) {
    return Reshape(SwapAxes(Reshape(x, {n.batch, n.states, n.tokens, -1}), 1, 2), shape);
  };
  results[0] = by_token(results[0], y);
  results[1] = Reshape(results[1], state);
  if (results.size() > 2) results[2] = by_token(results[2], states);
  return results;
}

}  // namespace

void AddStreamingOps(OpRegistry& registry) {
  registry.Add({
      .name = "causal_conv",
      .doc = "Convolves each channel of x [batch, channels, length] with its own taps, the last of "
             "which meets the current position. A state holds the (taps - 1) * dilation positions "
             "before x, and is zeros if it is left out. activation is none, silu or swish.",
      .kind = OpKind::kLayer,
      .inputs = {"x", Weight("w", Port::kFilters), Optional(Weight("bias")),
                 Optional(FirstState("past_state"))},
      .outputs = {"y", Optional("present_state")},
      .attrs = {{"dilation", 1}, {"activation", "none"}},
      .expand = CausalConv,
      .samples = {"[1,1,3]{1,2,3} [1,1,2]{10,1} [1]{0.5} outputs:2 "
                  "-> [1,1,3]{1.5,12.5,23.5} [1,1,1]{3}",
                  "[1,1,1]{3} [1,1,2]{10,1} _ [1,1,2]{1,2} dilation=2 outputs:2 "
                  "-> [1,1,1]{13} [1,1,2]{2,3}",
                  R"([2,3,5] [3,1,3] [3] [2,3,2] activation="silu" outputs:2)",
                  "[1,2,0] [2,1,2] _ [1,2,1] outputs:2", "[1,2,3] [2,1,1] outputs:2"},
      .rejects = {{"[1,2,3] [3,1,2]", "w [channels, 1, taps]"},
                  {"[1,1,3] [1,1,2] _ [1,1,2]", "past_state must be [1,1,1]"}},
  });
  registry.Add({
      .name = "delta_rule",
      .doc = "The recurrence beneath linear_attention; see primitives::DeltaRule.",
      .inputs = {"q", "k", "v", "gates", "rates", "state"},
      .outputs = {"y", "last_state", Optional("states")},
      .attrs = {RequiredAttr("corrects", AttrType::kBool)},
      .internal = true,
      .expand = TokenByToken,
      .fast = FastRule,
      .fast_bp = FastRuleBp,
  });
  registry.Add({
      .name = "linear_attention",
      .doc = "ONNX's LinearAttention, on [batch, tokens, heads * size]. Each head of v has a state "
             "S [depth, width], which starts at zero. A gated rule multiplies its rows by "
             "exp(decay) at each token. Then S gains k v', or under a delta rule "
             "k (beta * (v - S' k))', and y is scale * S' q. Adjacent heads share those that there "
             "are fewer of. A scale of 0 means 1/sqrt(depth).",
      .inputs = {"q", "k", "v", Optional(FirstState("past_state")), Optional("decay"),
                 Optional("beta")},
      .outputs = {"y", Optional("present_state"), Optional("states")},
      .attrs = {RequiredAttr("q_num_heads", AttrType::kInt),
                RequiredAttr("kv_num_heads", AttrType::kInt),
                {"v_num_heads", 0},
                {"update_rule", "gated_delta"},
                {"scale", 0.0}},
      .expand = LinearAttention,
      .samples =
          {R"([1,2,1]{1,2} [1,2,1]{1,3} [1,2,1]{4,5} update_rule="linear" q_num_heads=1 )"
           "kv_num_heads=1 outputs:2 -> [1,2,1]{4,38} [1,1,1,1]{19}",
           "[1,1,1]{3} [1,1,1]{2} [1,1,1]{7} [1,1,1,1]{4} [1,1,1]{-0.6931471805599453} "
           "[1,1,1]{0.5} q_num_heads=1 kv_num_heads=1 outputs:3 "
           "-> [1,1,1]{15} [1,1,1,1]{5} [1,1,1,1,1]{5}",
           "[2,3,8] [2,3,4]~-0.7..0.7 [2,3,6] [2,2,2,3] [2,3,4]~-1..0 [2,3,2]~0..1 q_num_heads=4 "
           "kv_num_heads=2 outputs:2",
           R"([1,10,2] [1,10,2]~-0.7..0.7 [1,10,2] _ _ [1,10,1]~0..1 update_rule="delta" )"
           "q_num_heads=1 kv_num_heads=1 v_num_heads=2 scale=0.5 outputs:1",
           R"([1,2,2] [1,2,2] [1,2,2] _ [1,2,2]~-1..0 update_rule="gated" q_num_heads=2 )"
           "kv_num_heads=2 outputs:2",
           R"([1,0,2] [1,0,2] [1,0,1] [1,1,2,1] update_rule="linear" q_num_heads=1 )"
           "kv_num_heads=1 outputs:3"},
      .rejects = {{"[1,1,1] [1,1,1] [1,1,1] q_num_heads=1 kv_num_heads=1", "takes a decay"},
                  {"[1,1,3] [1,1,2] [1,1,2] q_num_heads=3 kv_num_heads=2", "must divide"}},
  });
}

}  // namespace flatgrad::ops
