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
  Expr mask;    // Bool or in q's dtype, if there is one.
  Shape heads;  // The leading axes of all four, broadcast.
  double scale;
  bool causal;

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

Expr CheckedMask(const Call& call) {
  if (!call[3]) return {};
  if (IsInteger(call[3].dtype())) {
    Refuse("mask is ", ToString(call[3]),
           ". Cast it to bool, where true attends, or to a float that is added to the scores.");
  }
  const Expr mask = WithRank(call[3], 2);
  const Shape scores = {call[0].dim(-2), call[1].dim(-2)};
  if (BroadcastShapes({mask.dim(-2), mask.dim(-1)}, scores) != scores) {
    Refuse("the mask must broadcast to [..., ", scores[0], " queries, ", scores[1],
           " keys], but there are ", Describe(call), ".");
  }
  return mask.dtype() == kBool ? mask : Cast(mask, call[0].dtype());
}

Operands CheckOperands(const Call& call) {
  Operands x = {call[0], call[1], call[2]};
  if (x.q.rank() < 2 || x.k.rank() < 2 || x.v.rank() < 2 || x.q.dim(-1) != x.k.dim(-1) ||
      x.k.dim(-2) != x.v.dim(-2)) {
    Refuse("expected q [..., L, D], k [..., S, D] and v [..., S, Dv], but there are ",
           Describe(call), ".");
  }
  x.mask = CheckedMask(call);
  for (const Expr operand : {x.q, x.k, x.v, x.mask}) {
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
  x.scale =
      call.Has("scale") ? call.Float("scale") : 1 / std::sqrt(std::max<int64_t>(x.q.dim(-1), 1));
  x.causal = call.Bool("causal");
  return x;
}

Expr Attention(const Call& call) {
  const Operands x = CheckOperands(call);
  const TensorType result = {x.q.dtype(), x.ShapeOf(x.q.dim(-2), x.v.dim(-1))};
  if (result.size() == 0 || x.k.dim(-2) == 0) return Full(x.q, result, 0);
  Expr mask = x.mask;
  if (x.causal) {
    const Expr query = ExpandDims(Arange(x.q, x.q.dim(-2)), 1);
    mask = Restricted(mask, Arange(x.k, x.k.dim(-2)) <= query);
  }
  const Expr keys = WithoutUnseenRows(x.k, mask);
  const Expr scores = Masked(MatMul(x.q, SwapAxes(keys, -1, -2)) * x.scale, mask);
  return MatMul(x.mask ? SoftmaxOrZeros(scores) : Softmax(scores, -1),
                WithoutUnseenRows(x.v, mask));
}

bool CanFuse(const Operands& x) {
  // Without a mask's gradient the scores take no memory, but they still need a shape.
  const double scores = static_cast<double>(ElementCount(x.ShapeOf(x.q.dim(-2), 1))) *
                        static_cast<double>(x.k.dim(-2));
  return Supports(primitives::Attention(), x.q) && x.q.size() > 0 && x.v.size() > 0 && scores > 0 &&
         scores <= kMaxElements;
}

// The primitives take every operand broadcast to all the heads, and the mask, if any, last.
Exprs FusedInputs(const Operands& x, ExprSpan more = {}) {
  Exprs inputs;
  for (const Expr operand : {x.q, x.k, x.v}) {
    inputs.push_back(BroadcastTo(operand, x.ShapeOf(operand.dim(-2), operand.dim(-1))));
  }
  inputs.insert(inputs.end(), more.begin(), more.end());
  if (x.mask) inputs.push_back(BroadcastTo(x.mask, x.ShapeOf(x.q.dim(-2), x.k.dim(-2))));
  return inputs;
}

Exprs RunForward(const Operands& x) {
  return Emit(primitives::Attention{x.scale, x.causal}, FusedInputs(x));
}

Exprs FusedAttention(const Call& call) {
  const Operands x = CheckOperands(call);
  return CanFuse(x) ? Exprs{RunForward(x)[0]} : Exprs();
}

Exprs FusedAttentionBp(const Backward& call) {
  const Operands x = CheckOperands(call);
  if (!CanFuse(x)) return {};
  const Exprs forward = RunForward(x);
  Exprs gradients = Emit(primitives::AttentionBp{{x.scale, x.causal}},
                         FusedInputs(x, {forward[0], call.upstream(), forward[1]}));
  if (!x.mask || x.mask.dtype() == kBool) gradients.pop_back();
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
      .expand = Attention,
      .fast = FusedAttention,
      .fast_bp = FusedAttentionBp,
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
}

}  // namespace flatgrad::ops
