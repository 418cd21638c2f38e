// The attention layers that ONNX Runtime's tools put in the place of a model's pieces. Each settles
// its own conventions, and leaves the rest to multi_head_attention.
#include "ops/language/registry.h"
#include "ops/support/masks.h"

namespace flatgrad::ops {
namespace {

// [batch, sequence, heads * depth] as [batch, heads, sequence, depth].
Expr ByHeads(Expr x, int64_t heads) {
  if (x.rank() != 3 || heads <= 0 || x.dim(2) % heads != 0) {
    Refuse("expected [batch, sequence, ", heads, " heads * depth], but there is ", ToString(x));
  }
  return SwapAxes(Reshape(x, {x.dim(0), x.dim(1), heads, x.dim(2) / heads}), 1, 2);
}

// The attributes of multi_head_attention that both layers have, and then `more`.
Attrs WithScale(const Call& call, Attrs more) {
  if (call.Float("scale") != 0) more.Set("scale", call.Float("scale"));
  more.Set("causal", call.Bool("causal"));
  more.Set("pad_one_column", false);
  return more;
}

// q, k and v, each [batch, heads, sequence, depth].
Exprs GroupedOperands(const Call& call) {
  const int64_t heads = call.Int("num_heads");
  const int64_t groups = call.Int("kv_num_heads");
  Require(heads > 0 && groups > 0 && groups <= heads && heads <= kMaxElements, "num_heads is ",
          heads, ", and kv_num_heads ", groups);
  Require(!call[1] == !call[2], "k and v must be given together");
  if (call[1]) return {ByHeads(call[0], heads), ByHeads(call[1], groups), ByHeads(call[2], groups)};
  return Split(ByHeads(call[0], heads + 2 * groups), 1, {heads, groups, groups});
}

// A cache of `size` positions, of which `given` has the first.
Expr Lengthened(Expr given, int64_t size) {
  return Concat({given, FullAlong(given, 2, size - given.dim(2), 0)}, 2);
}

// How many of the last of `lengths` positions a sliding cache holds. Once it is full, it drops all
// that have left the window at one go, so that it seldom shifts.
Expr Resident(Expr lengths, int64_t room, int64_t window) {
  const Expr dropped = IntConstant(lengths, room - window + 1);
  return Where(lengths <= static_cast<double>(room), lengths,
               static_cast<double>(room) -
                   Apply("floormod", {static_cast<double>(room) - lengths, dropped}));
}

// `count` positions of a cache, from each sample's own `first` on.
Expr PositionsFrom(Expr cache, Expr first, int64_t count) {
  const Expr wanted = Reshape(first, {-1, 1, 1, 1}) + ArangeAlong(cache, count, 2, 4);
  const Expr inside = Minimum(wanted, static_cast<double>(cache.dim(2) - 1));
  return Apply("gather_elements",
               {cache, BroadcastTo(inside, {cache.dim(0), cache.dim(1), count, cache.dim(3)})},
               {{"axis", 2}});
}

Exprs GroupedQueryAttention(const Call& call) {
  Exprs x = GroupedOperands(call);
  const int64_t batch = x[0].dim(0);
  const int64_t count = x[0].dim(2);
  Require(!call[3] == !call[4] && (!call[3] || (call[3].rank() == 4 && call[4].rank() == 4)),
          "past_key and past_value must both be [batch, kv_num_heads, positions, depth]");
  Require(call[5].size() == batch && call[6].size() == 1, "last_positions is ", ToString(call[5]),
          " and total_length ", ToString(call[6]), ", but the batch is ", batch);
  const int64_t room = call[3] ? call[3].dim(2) : 0;
  const Expr total = Cast(call[6], kInt64);
  const Expr lengths = Reshape(Cast(call[5], kInt64), {batch}) + 1;
  // Only such facts are read as stay the same from one token to the next, for the plan's sake.
  const bool starts = Equal(total, static_cast<double>(count)).ReadInt() != 0;
  const int64_t window = call.Int("local_window_size");
  Require(window != 0, "local_window_size is 0, but must count the query's own key, or be -1");
  const bool slides = call.Bool("sliding_window_cache") && window > 0 && room >= window &&
                      (total > static_cast<double>(room)).ReadInt() != 0;
  Require(!slides || !call[10], "a bias cannot be used once a sliding cache is full");
  const int64_t size = slides ? room + count : Maximum(total, static_cast<double>(room)).ReadInt();
  Require(size >= count && size <= room + count, "total_length is ", size, ", but there are ", room,
          " past positions and ", count, " new ones");
  const Expr earlier = starts ? ZerosLike(lengths) : lengths - static_cast<double>(count);

  if (call.Bool("do_rotary")) {
    Require(call[7] && call[8] && call[7].rank() == 2, "do_rotary needs both caches of angles");
    Expr positions = call[9] ? call[9] : ExpandDims(earlier, 1) + Arange(total, count);
    if (call[9] && starts) positions = Slice(Reshape(positions, {-1}), 0, 0, 1);
    for (const int index : {0, 1}) {
      x[index] = Apply("rotary_embedding", {x[index], call[7], call[8], positions},
                       {{"interleaved", call.Bool("rotary_interleaved")},
                        {"rotary_embedding_dim", 2 * call[7].dim(1)}});
    }
  }
  // Where the new keys go, and where they end.
  const Expr first = slides ? Resident(earlier, room, window) : earlier;
  const Expr end = slides ? lengths - earlier + first : lengths;
  Attrs attrs = WithScale(call, {{"left_window_size", window > 0 ? window - 1 : -1},
                                 {"softcap", call.Float("softcap")}});
  const Expr bias = call[10];
  Exprs results;
  if (starts) {
    const Expr real = Arange(total, count) < Reshape(lengths, {batch, 1, 1, 1});
    results =
        ApplyAll("multi_head_attention", {x[0], x[1], x[2], Restricted(bias, real)}, attrs, 3);
    results = {results[0], Lengthened(x[1], size), Lengthened(x[2], size)};
  } else if (!slides && size == room + count &&
             SumAll(Cast(NotEqual(earlier, static_cast<double>(room)), kInt64)).ReadInt() == 0) {
    results =
        ApplyAll("multi_head_attention", {x[0], x[1], x[2], bias, call[3], call[4]}, attrs, 3);
  } else {
    const auto updated = [&](int index) {
      return Apply("tensor_scatter", {Lengthened(call[index + 2], size), x[index], first});
    };
    attrs.Set("pad_one_column", true);
    results = ApplyAll("multi_head_attention",
                       {x[0], updated(1), updated(2), bias, Expr(), Expr(), end}, attrs, 3);
  }
  for (int index = 1; slides && index < 3; ++index)
    results[index] = PositionsFrom(results[index], end - Resident(lengths, room, window), room);
  const Expr y = SwapAxes(results[0], 1, 2);
  return {Reshape(y, {batch, count, y.dim(2) * y.dim(3)}), results[1], results[2]};
}

// Where keys are real, as bool[batch, 1, queries or 1, keys].
Expr RealKeys(Expr padding, int64_t batch, int64_t keys) {
  if (padding.rank() == 1 && (padding.size() == batch || padding.size() == 2 * batch)) {
    const Expr key = Arange(padding, keys);
    const auto bound = [&](int index) {
      return Reshape(Cast(Slice(padding, 0, index * batch, batch), kInt64), {batch, 1, 1, 1});
    };
    return padding.size() == batch ? key < bound(0) : And(key < bound(0), key >= bound(1));
  }
  if ((padding.rank() != 2 && padding.rank() != 3) || padding.dim(-1) != keys) {
    Refuse("the padding is ", ToString(padding), ", but must be [batch], [2 * batch], [batch, ",
           keys, " keys] or [batch, queries, keys]");
  }
  return ExpandDims(padding.rank() == 2 ? ExpandDims(padding, 1) : padding, 1) > 0;
}

Exprs PaddedAttention(const Call& call) {
  Require(call[0].rank() == 3 && call[1].rank() >= 3 && call[1].rank() == call[2].rank(),
          "expected q [batch, sequence, heads * depth], and k and v alike or with their heads "
          "apart, but there are ",
          ToString(call[0]), ", ", ToString(call[1]), " and ", ToString(call[2]));
  Require(!call.Bool("causal") || call[0].dim(1) == call[1].dim(-2),
          "causal needs a key for each query, but q is ", ToString(call[0]), " and k ",
          ToString(call[1]));
  Exprs x = {call[0], call[1], call[2]};
  if (call[3]) {
    const int64_t depth = x[0].dim(2);
    Require(call[3].rank() == 1 && call[3].size() > 2 * depth, "the bias is ", ToString(call[3]),
            ", but must hold those of q, k and v");
    const Exprs biases = Split(call[3], 0, {depth, depth, call[3].size() - 2 * depth});
    for (int index = 0; index < 3; ++index) {
      if (x[index].rank() == 3) x[index] = x[index] + biases[index];
    }
  }
  Expr mask = call[5];
  if (call[4]) {
    const int64_t keys = x[1].dim(-2) + (call[6] ? call[6].dim(2) : 0);
    const Expr lowered =
        Where(RealKeys(call[4], x[0].dim(0), keys), Scalar(x[0], 0), call.Float("padding_score"));
    mask = mask ? mask + lowered : lowered;
  }
  const int64_t heads = call.Int("num_heads");
  return ApplyAll("multi_head_attention", {x[0], x[1], x[2], mask, call[6], call[7]},
                  WithScale(call, {{"q_num_heads", heads}, {"kv_num_heads", heads}}), 3);
}

}  // namespace

void AddAttentionLayersOps(OpRegistry& registry) {
  registry.Add({
      .name = "grouped_query_attention",
      .doc =
          "ONNX Runtime's GroupQueryAttention, on [batch, sequence, heads * depth]. Without k and "
          "v, q holds all three. The new keys of a sample end at its last position, unless "
          "total_length is the length of the sequence, which then starts at 0. The caches grow to "
          "total_length, or keep their size if that is more. With sliding_window_cache, one that "
          "holds a window keeps its size, and drops its oldest keys when it is full. A scale of 0 "
          "means 1/sqrt(depth).",
      .inputs = {"q", Optional("k"), Optional("v"), Optional("past_key"), Optional("past_value"),
                 Index("last_positions"), Index("total_length"), Optional(Setting("cos_cache")),
                 Optional(Setting("sin_cache")), Optional(Index("position_ids")), Optional("bias")},
      .outputs = {"y", Optional("present_key"), Optional("present_value")},
      .attrs = {RequiredAttr("num_heads", AttrType::kInt),
                RequiredAttr("kv_num_heads", AttrType::kInt),
                {"scale", 0.0},
                {"causal", true},
                {"local_window_size", -1},
                {"sliding_window_cache", false},
                {"softcap", 0.0},
                {"do_rotary", false},
                {"rotary_interleaved", false}},
      .expand = GroupedQueryAttention,
      .samples =
          {"[1,2,4]{0,0,1,2,0,0,1,4} _ _ _ _ int32[1]{1} int32[]{2} num_heads=2 kv_num_heads=1 "
           "-> [1,2,2]{2,2,3,3}",
           "[1,1,1]{0} [1,1,1]{5} [1,1,1]{6} [1,1,1,1]{1} [1,1,1,1]{2} int32[1]{1} int32[]{2} "
           "num_heads=1 kv_num_heads=1 outputs:3 -> [1,1,1]{4} [1,1,2,1]{1,5} [1,1,2,1]{2,6}",
           "[1,1,1]{0} [1,1,1]{5} [1,1,1]{6} [1,1,3,1]{1,7,7} [1,1,3,1]{2,9,9} int32[1]{1} "
           "int32[]{2} num_heads=1 kv_num_heads=1 outputs:3 "
           "-> [1,1,1]{4} [1,1,3,1]{1,5,7} [1,1,3,1]{2,6,9}",
           "[1,1,1]{0} [1,1,1]{5} [1,1,1]{6} [1,1,3,1]{1,2,3} [1,1,3,1]{7,8,2} int32[1]{5} "
           "int32[]{6} num_heads=1 kv_num_heads=1 local_window_size=2 sliding_window_cache=true "
           "outputs:2 -> [1,1,1]{4} [1,1,3,1]{3,5,5}",
           "[2,1,8] [2,1,4] [2,1,4] [2,1,3,4] [2,1,3,4] int32[2]{3,2} int32[]{4} [4,1] [4,1] "
           "num_heads=2 kv_num_heads=1 do_rotary=true local_window_size=2"},
      .rejects = {{"[1,1,1] [1,1,1] [1,1,1] _ _ int32[1]{4} int32[]{5} num_heads=1 kv_num_heads=1",
                   "0 past positions"}},
  });
  registry.Add({
      .name = "padded_attention",
      .doc =
          "ONNX Runtime's MultiHeadAttention. The bias holds those of q, k and v, and is not "
          "added to keys and values that have four axes. padding_score is added to the scores "
          "of keys where the padding is 0. With one axis, it gives the end of each sample's real "
          "keys, and then perhaps their start. A scale of 0 means 1/sqrt(depth).",
      .inputs = {"q", "k", "v", Optional(Weight("bias")), Optional(Index("padding")),
                 Optional("score_bias"), Optional("past_key"), Optional("past_value")},
      .outputs = {"y", Optional("present_key"), Optional("present_value")},
      .attrs = {RequiredAttr("num_heads", AttrType::kInt),
                {"scale", 0.0},
                {"causal", false},
                {"padding_score", -1e4}},
      .expand = PaddedAttention,
      .samples =
          {"[1,1,1]{-1} [1,3,1]{1,2,3} [1,3,1]{2,4,9} [3]{1,5,10} int32[1]{2} num_heads=1 "
           "-> [1,1,1]{13}",
           "[1,1,1]{0} [1,3,1]{1,2,3} [1,3,1]{2,4,8} _ int32[2]{3,1} num_heads=1 -> [1,1,1]{6}",
           "[1,2,4] [1,2,4] [1,2,6] [14] int32[1,3]{1,0,1} [1,2,2,3] [1,2,1,2] [1,2,1,3] "
           "num_heads=2 causal=true outputs:3"},
      .rejects = {{"[1,1,1] [1,3,1] [1,3,1] _ int32[1,2]{1,1} num_heads=1", "the padding is"}},
  });
}

}  // namespace flatgrad::ops
