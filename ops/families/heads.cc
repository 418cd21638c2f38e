// The transformer ops that know of heads: whole attention layers, and rotary position embedding.
#include <cmath>

#include "ops/language/registry.h"
#include "ops/support/masks.h"

namespace flatgrad::ops {
namespace {

// x as [batch, heads, sequence, depth], if it is [batch, sequence, heads * depth].
Expr SplitHeads(const Call& call, Expr x, absl::string_view count_attr, int64_t otherwise = 0) {
  const int64_t given = call.Has(count_attr) ? call.Int(count_attr) : 0;
  const int64_t heads = given != 0 ? given : otherwise;
  if (x.rank() == 4 && (heads == 0 || heads == x.dim(1))) return x;
  if (x.rank() != 3 || heads <= 0 || x.dim(2) % heads != 0) {
    Refuse("expected [batch, heads, sequence, depth], or [batch, sequence, heads * depth] and ",
           count_attr, ", but there are ", ToString(x), " and ", count_attr, "=", heads);
  }
  return SwapAxes(Reshape(x, {x.dim(0), x.dim(1), heads, x.dim(2) / heads}), 1, 2);
}

// Undoes SplitHeads, if that changed `like`.
Expr JoinHeads(Expr x, Expr like) {
  if (like.rank() == 4) return x;
  return Reshape(SwapAxes(x, 1, 2), {x.dim(0), x.dim(2), x.dim(1) * x.dim(3)});
}

Expr Rotate(const Call& call) {
  const bool whole_heads = call[0].rank() == 3 && call[1].size() > 0 && call[1].rank() > 0 &&
                           call.Int("rotary_embedding_dim") == 0;
  const Expr x = SplitHeads(call, call[0], "num_heads",
                            whole_heads ? call[0].dim(2) / (2 * call[1].dim(-1)) : 0);
  Expr positions = call[3];
  if (positions && positions.rank() < 2 && positions.size() == 1) {
    positions = Cast(positions, kInt64) + ArangeAlong(x, x.dim(2), 1, 2);
  }
  const int64_t depth = x.dim(3);
  const int64_t turned =
      call.Int("rotary_embedding_dim") == 0 ? depth : call.Int("rotary_embedding_dim");
  Require(turned > 0 && turned <= depth && turned % 2 == 0, "cannot rotate ", turned,
          " of a head's ", depth, " elements in pairs");
  const int64_t pairs = turned / 2;
  const auto angles = [&](Expr cache) {
    if (positions) cache = Apply("gather", {cache, positions});
    const Shape full = {x.dim(0), x.dim(2), pairs};
    Require(
        cache.rank() == 3 && cache.dim(2) == pairs && BroadcastShapes(cache.shape(), full) == full,
        "the caches must give ", ToString(full), " angles, but give ", ToString(cache));
    return ExpandDims(cache, 1);
  };
  // Both elements of a pair have its angle.
  const bool interleaved = call.Bool("interleaved");
  const auto for_each_element = [&](Expr table) {
    const Expr both = Apply("stack", {table, table}, {{"axis", interleaved ? 4 : 3}});
    return Reshape(both, {table.dim(0), 1, table.dim(2), turned});
  };
  const Expr rotated = Apply("turn_pairs",
                             {Slice(x, 3, 0, turned), for_each_element(angles(call[1])),
                              for_each_element(angles(call[2]))},
                             {{"interleaved", interleaved}});
  return JoinHeads(
      turned == depth ? rotated : Concat({rotated, Slice(x, 3, turned, depth - turned)}, 3),
      call[0]);
}

// Each is [batch, heads, sequence, depth], and k and v include the past.
struct Layer {
  Expr q, k, v;
  int64_t past = 0;
  double scale = 0;

  Shape Scores() const { return {q.dim(0), q.dim(1), q.dim(2), k.dim(2)}; }

  // Splits an axis of the queries' heads in two, so that the heads of a group share a key.
  Expr Grouped(Expr x) const {
    const int64_t groups = x.dim(1) == 1 ? 1 : k.dim(1);
    return Reshape(x, {x.dim(0), groups, x.dim(1) / groups, x.dim(2), x.dim(3)});
  }
  Expr Ungrouped(Expr x) const { return Reshape(x, {x.dim(0), q.dim(1), x.dim(3), x.dim(4)}); }
};

Layer LayerOf(const Call& call) {
  Layer layer = {SplitHeads(call, call[0], "q_num_heads"),
                 SplitHeads(call, call[1], "kv_num_heads"),
                 SplitHeads(call, call[2], "kv_num_heads")};
  auto& [q, k, v, past, scale] = layer;
  Require(!call[4] == !call[5], "past_key and past_value must be given together");
  if (call[4]) {
    k = Concat({call[4], k}, 2);
    v = Concat({call[5], v}, 2);
    past = call[4].dim(2);
  }
  if (k.dim(1) == 0 || q.dim(1) % k.dim(1) != 0 || v.dim(1) != k.dim(1) || q.dim(0) != k.dim(0) ||
      v.dim(0) != k.dim(0)) {
    Refuse("q ", ToString(q), ", k ", ToString(k), " and v ", ToString(v), " must have one batch ",
           "size, and the heads of k and v must divide those of q");
  }
  scale = call.Has("scale") ? call.Float("scale") : 1 / std::sqrt(static_cast<double>(q.dim(3)));
  return layer;
}

// The mask with four axes. Keys past its end are hidden, unless it broadcasts over them.
Expr GivenMask(const Call& call, const Layer& layer) {
  Expr mask = call[3];
  if (mask.dtype() != kBool) mask = Cast(mask, layer.q.dtype());
  mask = WithRank(mask, 4);
  const int64_t rest = layer.k.dim(2) - mask.dim(3);
  if (rest > 0 && (mask.dim(3) != 1 || call.Bool("pad_one_column"))) {
    mask = Concat({mask, FullAlong(mask, 3, rest, mask.dtype() == kBool ? 0 : kHidden)}, 3);
  }
  Require(BroadcastShapes(mask.shape(), layer.Scores()) == layer.Scores(), "the mask ",
          ToString(mask), " does not broadcast to the scores ", ToString(layer.Scores()));
  return mask;
}

// How many keys of each sample are real, as int64[batch, 1, 1, 1]; false if all are.
Expr KeyLengths(const Call& call, const Layer& layer) {
  return call[6] ? Reshape(Cast(call[6], kInt64), {layer.q.dim(0), 1, 1, 1}) : Expr();
}

// Where the real keys are, along `axis` of four.
Expr RealKeys(const Call& call, const Layer& layer, int axis) {
  return ArangeAlong(layer.k, layer.k.dim(2), axis, 4) < KeyLengths(call, layer);
}

// How far each key lies ahead of each query. The queries follow the past, or else are the last of
// the real positions.
Expr DistancesAhead(const Call& call, const Layer& layer) {
  const int64_t queries = layer.q.dim(2);
  const Term first = call[6] && !call[4] ? KeyLengths(call, layer) - static_cast<double>(queries)
                                         : Term(static_cast<double>(layer.past));
  return Arange(layer.k, layer.k.dim(2)) - (ArangeAlong(layer.q, queries, 2, 4) + first);
}

// All that hides keys, as one bool or float mask with four axes; false if there is nothing.
Expr WholeMask(const Call& call, const Layer& layer, bool causal) {
  Expr mask = call[3] ? GivenMask(call, layer) : Expr();
  const auto left = static_cast<double>(call.Int("left_window_size"));
  const auto right = static_cast<double>(causal ? 0 : call.Int("right_window_size"));
  if (left >= 0) mask = Restricted(mask, DistancesAhead(call, layer) >= -left);
  if (right >= 0) mask = Restricted(mask, DistancesAhead(call, layer) <= right);
  return call[6] ? Restricted(mask, RealKeys(call, layer, 3)) : mask;
}

// The padding of a cache may hold anything. The attention op keeps it out under a bool mask only.
Layer WithZeroPadding(const Call& call, Layer layer) {
  if (!call[6]) return layer;
  layer.k = Where(RealKeys(call, layer, 2), layer.k, 0);
  layer.v = Where(RealKeys(call, layer, 2), layer.v, 0);
  return layer;
}

// A group of heads shares its keys, so only what is hidden from all of them is left out.
Layer WithoutUnseenKeys(const Call& call, Layer layer) {
  const Expr mask = WholeMask(call, layer, call.Bool("causal"));
  if (!mask || mask.dtype() != kBool) return WithZeroPadding(call, layer);
  const Expr by_group = Max(layer.Grouped(mask), {2});
  layer.k = WithoutUnseenRows(layer.k, by_group);
  layer.v = WithoutUnseenRows(layer.v, by_group);
  return layer;
}

// For a node that caps the scores or asks to see them: (y, the scores at the stage asked for).
Exprs AttendInSteps(const Call& call, const Layer& layer) {
  const int64_t mode = call.Int("qk_matmul_output_mode");
  Require(mode >= 0 && mode <= 3, "qk_matmul_output_mode is ", mode, ", but must be from 0 to 3");
  const Expr keys = SwapAxes(ExpandDims(layer.k, 2), -1, -2);
  const Expr raw = layer.Ungrouped(MatMul(layer.Grouped(layer.q), keys)) * layer.scale;
  const double cap = call.Float("softcap");
  const Expr capped = cap > 0 ? cap * Tanh(raw / cap) : raw;
  const Expr masked = Masked(capped, WholeMask(call, layer, call.Bool("causal")));
  const DType precision =
      Promote(masked.dtype(), call.DTypeOr("softmax_precision", masked.dtype()));
  const Expr weights = Cast(SoftmaxOrZeros(Cast(masked, precision)), layer.q.dtype());
  const Expr stages[] = {raw, capped, masked, weights};
  return {layer.Ungrouped(MatMul(layer.Grouped(weights), ExpandDims(layer.v, 2))), stages[mode]};
}

Expr AttendAtOnce(const Call& call, Layer layer) {
  // The attention op knows the causal mask that starts in the corner, and skips what that hides.
  const bool causal = call.Bool("causal");
  const bool in_corner = layer.past == 0 && !call[6];
  const Expr mask = WholeMask(call, layer, causal && !in_corner);
  if (mask && mask.dtype() != kBool) layer = WithZeroPadding(call, layer);
  return layer.Ungrouped(Apply("attention",
                               {layer.Grouped(layer.q), ExpandDims(layer.k, 2),
                                ExpandDims(layer.v, 2), mask ? layer.Grouped(mask) : mask},
                               {{"scale", layer.scale}, {"causal", causal && in_corner}}));
}

Exprs MultiHeadAttention(const Call& call) {
  const Layer layer = LayerOf(call);
  const bool wider = call.DTypeOr("softmax_precision", layer.q.dtype()) > layer.q.dtype();
  if (call.output_count() > 3 || call.Float("softcap") > 0 || wider) {
    // The scores that are shown are those of the keys as given.
    return {JoinHeads(AttendInSteps(call, WithoutUnseenKeys(call, layer))[0], call[0]), layer.k,
            layer.v, AttendInSteps(call, layer)[1]};
  }
  return {JoinHeads(AttendAtOnce(call, layer), call[0]), layer.k, layer.v};
}

}  // namespace

void AddHeadsOps(OpRegistry& registry) {
  registry.Add({
      .name = "multi_head_attention",
      .doc = "ONNX's Attention, on [batch, heads, sequence, depth] or [batch, sequence, heads * "
             "depth], with grouped heads and a cache of past keys and values. A query that sees no "
             "key gives zeros. softcap applies before the mask. For causal and the windows, the "
             "queries follow the past, or are the last of the key_lengths positions. A short mask "
             "hides the keys past its end, but one column broadcasts if pad_one_column is false.",
      .inputs = {"q", "k", "v", Optional(Untyped("mask")), Optional("past_key"),
                 Optional("past_value"), Optional(Index("key_lengths"))},
      .outputs = {"y", Optional("present_key"), Optional("present_value"), Optional("scores")},
      .attrs = {{"causal", false},
                OptionalAttr("q_num_heads", AttrType::kInt),
                OptionalAttr("kv_num_heads", AttrType::kInt),
                OptionalAttr("scale", AttrType::kFloat),
                {"left_window_size", -1},
                {"right_window_size", -1},
                {"pad_one_column", true},
                {"softcap", 0.0},
                {"qk_matmul_output_mode", 0},
                OptionalAttr("softmax_precision", AttrType::kString)},
      .expand = MultiHeadAttention,
      .samples =
          {"[1,2,2]{0,0,0,0} [1,2,1]{1,2} [1,2,1]{2,4} q_num_heads=2 kv_num_heads=1 "
           "causal=true outputs:1 -> [1,2,2]{2,2,3,3}",
           "[1,1,1,1]{0} [1,1,1,1]{1} [1,1,1,1]{6} _ [1,1,1,1]{1} [1,1,1,1]{2} causal=true "
           "outputs:3 -> [1,1,1,1]{4} [1,1,2,1]{1,1} [1,1,2,1]{2,6}",
           "[1,1,2,1]{0,0} [1,1,2,1]{1,2} [1,1,2,1]{2,4} causal=true softcap=1 -> [1,1,2,1]{2,3}",
           "[1,1,1,1]{0} [1,1,2,1]{1,2} [1,1,2,1]{2,4} [1]{5} -> [1,1,1,1]{2}",
           "[1,1,1,1]{0} [1,1,2,1]{1,2} [1,1,2,1]{2,4} [1]{5} pad_one_column=false -> [1,1,1,1]{3}",
           "[1,1,1,1]{0} [1,1,3,1]{1,2,nan} [1,1,3,1]{2,4,nan} [3]{0,0,0} _ _ int64[1]{2} "
           "causal=true kink -> [1,1,1,1]{3}",
           "[1,2,1,1]{0,0} [1,1,2,1]{1,nan} [1,1,2,1]{2,inf} bool[2]{1,0} softcap=1 outputs:1 kink "
           "-> [1,2,1,1]{2,2} <- [1,2,1,1]{0,0} [1,1,2,1]{0,0} [1,1,2,1]{2,0} _",
           "[1,1,3,1]{0,0,0} [1,1,3,1]{1,2,3} [1,1,3,1]{2,4,8} left_window_size=0 "
           "right_window_size=1 -> [1,1,3,1]{3,6,8}",
           "[1,1,1,1]{1} [1,1,1,1]{2} [1,1,1,1]{3} [1]{5} softcap=2 qk_matmul_output_mode=1 "
           "-> [1,1,1,1]{3} [1,1,1,1]{2} [1,1,1,1]{3} [1,1,1,1]{1.5231883119115297}",
           "[2,4,2,3] [2,2,3,3] [2,2,3,2] [4,2,2] _ _ int64[2]{1,3} outputs:1",
           "[1,2,2,3] [1,1,3,3] [1,1,3,2] [2,3] softcap=2 qk_matmul_output_mode=3 outputs:4"},
      .rejects = {{"[1,2,4] [1,2,4] [1,2,4]", "q_num_heads"},
                  {"[1,3,1,1] [1,2,1,1] [1,2,1,1]", "must divide"}},
  });
  registry.Add({
      .name = "rotary_embedding",
      .doc = "Rotates pairs of each head's first rotary_embedding_dim elements, by default all. A "
             "pair is one from each half, or two neighbours if interleaved. The caches are [batch, "
             "sequence, pairs], or [positions, pairs] with position_ids, which are [batch, "
             "sequence] or only the first position.",
      .inputs = {"x", Setting("cos_cache"), Setting("sin_cache"), Optional(Index("position_ids"))},
      .attrs = {{"interleaved", false}, {"rotary_embedding_dim", 0}, {"num_heads", 0}},
      .expand = Rotate,
      .samples = {"[1,1,1,4]{1,2,3,4} [1,1,2]{0,1} [1,1,2]{1,0} -> [1,1,1,4]{-3,2,1,4}",
                  "[1,1,1,4]{1,2,3,4} [1,1,2]{0,1} [1,1,2]{1,0} interleaved=true "
                  "-> [1,1,1,4]{-2,1,3,4}",
                  "[1,2,4]{1,2,3,4,5,6,7,8} [3,1]{9,1,0} [3,1]{9,0,1} int64[1]{1} "
                  "-> [1,2,4]{1,2,3,4,-6,5,-8,7}",
                  "[2,3,12] [5,2] [5,2] int64[2,3]~0..4 num_heads=2 rotary_embedding_dim=4"},
      .rejects = {{"[1,1,1,3] [1,1,1] [1,1,1]", "in pairs"}},
  });
}

}  // namespace flatgrad::ops
