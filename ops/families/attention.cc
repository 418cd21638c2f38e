// Scaled dot-product attention.
#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/attention.h"
#include "ops/support/masks.h"

namespace flatgrad::ops {
namespace {

struct Operands {
  Expr q, k, v;
  Expr bias;  // Each of the masks may be missing.
  Expr seen;
  Shape heads;  // The leading axes of all those, broadcast.
  primitives::Attention rules;

  Shape ShapeOf(int64_t rows, int64_t columns) const {
    const Shape shape = Joined(heads, {rows, columns});
    CheckShape(shape);
    return shape;
  }
};

std::string Describe(const Call& call) {
  return absl::StrCat("q: ", ToString(call[0]), ", k: ", ToString(call[1]),
                      ", v: ", ToString(call[2]), call[3] ? ", mask: " + ToString(call[3]) : "");
}

Expr CheckedMask(const Call& call, Expr given) {
  if (IsInteger(given.dtype())) {
    Refuse("mask is ", ToString(given),
           ". Cast it to bool, where true attends, or to a float that is added to the scores.");
  }
  const Expr mask = WithRank(given, 2);
  const Shape scores = {call[0].dim(-2), call[1].dim(-2)};
  if (BroadcastShapes({mask.dim(-2), mask.dim(-1)}, scores) != scores) {
    Refuse("the mask must broadcast to [..., ", scores[0], " queries, ", scores[1],
           " keys], but there are ", Describe(call), ".");
  }
  return mask.dtype() == kBool ? mask : Cast(mask, call[0].dtype());
}

// Each of the two ops has its own attributes.
template <bool kWritten>
Operands CheckOperands(const Call& call) {
  Operands x = {call[0], call[1], call[2]};
  if (x.q.rank() < 2 || x.k.rank() < 2 || x.v.rank() < 2 || x.q.dim(-1) != x.k.dim(-1) ||
      x.k.dim(-2) != x.v.dim(-2)) {
    Refuse("expected q [..., L, D], k [..., S, D] and v [..., S, Dv], but there are ",
           Describe(call), ".");
  }
  for (const Expr mask : {call[3], call[4]}) {
    if (mask) (mask.dtype() == kBool ? x.seen : x.bias) = CheckedMask(call, mask);
  }
  for (const Expr operand : {x.q, x.k, x.v, x.bias, x.seen}) {
    if (!operand) continue;
    const std::optional<Shape> heads =
        BroadcastShapes(x.heads, IntSpan(operand.shape()).first(operand.rank() - 2));
    if (!heads) {
      Refuse("the leading axes do not broadcast in ", Describe(call),
             ". For grouped heads, reshape q to [..., groups, heads in a group, L, D], and give k "
             "and v a 1 there.");
    }
    x.heads = *heads;
  }
  x.rules.scale =
      call.Has("scale") ? call.Float("scale") : 1 / std::sqrt(std::max<int64_t>(x.q.dim(-1), 1));
  x.rules.causal = !kWritten && call.Bool("causal");
  if (kWritten && x.seen) x.rules.fill = call.Float("fill");
  x.rules.zero_if_blind = kWritten ? call.Bool("zero_if_blind") : static_cast<bool>(call[3]);
  return x;
}

template <bool kWritten>
Expr Attention(const Call& call) {
  const Operands x = CheckOperands<kWritten>(call);
  const TensorType result = {x.q.dtype(), x.ShapeOf(x.q.dim(-2), x.v.dim(-1))};
  if (result.size() == 0 || x.k.dim(-2) == 0) return Full(x.q, result, 0);
  Expr hiding = x.rules.fill ? Expr() : x.seen;
  Expr bias = x.bias;
  if (x.rules.causal) {
    Expr& mask = bias ? bias : hiding;
    mask = Restricted(mask, Arange(x.k, x.k.dim(-2)) <= ExpandDims(Arange(x.q, x.q.dim(-2)), 1));
  }
  Expr scores = MatMul(x.q, SwapAxes(WithoutUnseenRows(x.k, hiding), -1, -2)) * x.rules.scale;
  if (x.rules.fill) scores = Where(x.seen, scores, *x.rules.fill);
  scores = Masked(Masked(scores, bias), hiding);
  return MatMul(x.rules.zero_if_blind ? SoftmaxOrZeros(scores) : Softmax(scores, -1),
                WithoutUnseenRows(x.v, hiding));
}

bool CanFuse(const Operands& x) {
  // Without a mask's gradient the scores take no memory, but they still need a shape.
  const double scores = static_cast<double>(ElementCount(x.ShapeOf(x.q.dim(-2), 1))) *
                        static_cast<double>(x.k.dim(-2));
  return Supports(x.rules, x.q) && x.q.size() > 0 && x.v.size() > 0 && scores > 0 &&
         scores <= kMaxElements;
}

// The primitives take every operand broadcast to all the heads, and the masks last.
Exprs FusedInputs(const Operands& x, ExprSpan more = {}) {
  Exprs inputs;
  for (const Expr operand : {x.q, x.k, x.v}) {
    inputs.push_back(BroadcastTo(operand, x.ShapeOf(operand.dim(-2), operand.dim(-1))));
  }
  inputs.insert(inputs.end(), more.begin(), more.end());
  for (const Expr mask : {x.bias, x.seen}) {
    if (mask) inputs.push_back(BroadcastTo(mask, x.ShapeOf(x.q.dim(-2), x.k.dim(-2))));
  }
  return inputs;
}

template <bool kWritten>
Exprs FusedAttention(const Call& call) {
  const Operands x = CheckOperands<kWritten>(call);
  return CanFuse(x) ? Exprs{Emit(x.rules, FusedInputs(x))[0]} : Exprs();
}

template <bool kWritten>
Exprs FusedAttentionBp(const Backward& call) {
  const Operands x = CheckOperands<kWritten>(call);
  if (!CanFuse(x)) return {};
  const Exprs forward = Emit(x.rules, FusedInputs(x));
  Exprs gradients = Emit(primitives::AttentionBp{x.rules},
                         FusedInputs(x, {forward[0], call.upstream(), forward[1]}));
  if (!x.bias) gradients.pop_back();
  return gradients;
}

}  // namespace

void AddAttentionOps(OpRegistry& registry) {
  registry.Add({
      .name = "attention",
      .doc = "Computes softmax(scale * q k' + mask) v for q [..., L, D], k [..., S, D] and v [..., "
             "S, Dv]. Leading axes broadcast, which gives grouped heads. scale defaults to "
             "1/sqrt(D). A bool mask hides a key where it is false, and a float one is added. With "
             "causal, query i sees keys 0 to i. A query whose mask hides every key gives zeros.",
      .inputs = {"q", "k", "v", Optional(Untyped("mask"))},
      .attrs = {OptionalAttr("scale", AttrType::kFloat), {"causal", false}},
      .expand = Attention<false>,
      .fast = FusedAttention<false>,
      .fast_bp = FusedAttentionBp<false>,
      .samples = {"[1,4]{2,0,0,0} [2,4]{1,0,0,0,0,1,0,0} [2,1]{1,0} -> [1,1]{0.7310585786300049}",
                  "[2,1]{0,0} [3,1]{1,2,3} [3,1]{2,4,9} causal=true -> [2,1]{2,3}",
                  "[2,1]{0,0} [3,1]{1,2,3} [3,1]{2,4,9} bool[2,3]{0,1,1,0,0,0} -> [2,1]{6.5,0}",
                  ("[1,1]{0} [2,1]{1,nan} [2,1]{2,inf} bool[2]{1,0} kink -> [1,1]{2} "
                   "<- [1,1]{0} [2,1]{0,0} [2,1]{1,0} _"),
                  "[2,3] [0,3] [0,1] -> [2,1]{0,0}", "[2,3,4] [2,5,4] [2,5,3] [3,5] scale=0.7",
                  "[2,2,3,2] [2,1,4,2] [2,1,4,3] [4] causal=true", "[7,9] [18,9] [18,2] [2,1,18]"},
      .rejects = {{"[2,3] [2,4] [2,4]", "expected q"},
                  {"[2,3] [4,3] [4,3] [2,3]", "the mask must broadcast"},
                  {"[2,3] [4,3] [4,3] int64[4]~0..1", "Cast it to bool"},
                  {"[4,2,3] [2,2,3] [2,2,3]", "grouped heads"}},
  });
  registry.Add({
      .name = "written_attention",
      .doc = "Attention as models write it out: softmax(where(seen, scale * q k', fill) + bias) v. "
             "A query whose scores are all -inf gives NaN, or with zero_if_blind zeros.",
      .inputs = {"q", "k", "v", Optional("bias"), Optional(Condition("seen"))},
      .attrs = {{"scale", 1.0}, {"fill", kHidden}, {"zero_if_blind", false}},
      .internal = true,
      .expand = Attention<true>,
      .fast = FusedAttention<true>,
      .fast_bp = FusedAttentionBp<true>,
  });
}

}  // namespace flatgrad::ops
