// Products in which each token chooses its matrices, as in a mixture of experts.
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/grouped_product.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

using primitives::GroupedProduct;

// The definition multiplies each row by every matrix, and keeps one result.
Expr ByEveryMatrix(const Call& call) {
  const Expr all = Apply("matmul", {call[0], call[1]}, {{"transpose_b", call.Bool("transpose_b")}});
  const Expr chosen = Equal(ArangeAlong(all, all.dim(0), 0, 3), ExpandDims(call[2], 1));
  return Sum(Where(chosen, all, 0), {0});
}

// Nothing where the back end lacks it.
Expr InGroups(const Call& call, GroupedProduct::Form form, Expr x, Expr other) {
  const GroupedProduct product = {form, call[1].dim(0)};
  return Supports(product, x) ? Emit(product, {x, other, call[2]})[0] : Expr();
}

Expr TimesMatrices(const Call& call, Expr x, bool flips) {
  return InGroups(call, flips ? GroupedProduct::kTransposed : GroupedProduct::kPlain, x, call[1]);
}

Expr ByOwnMatrix(const Call& call) {
  return TimesMatrices(call, call[0], call.Bool("transpose_b"));
}

Exprs ByOwnMatrixBp(const Backward& b) {
  const bool flips = b.Bool("transpose_b");
  const Expr dx = TimesMatrices(b, b.upstream(), !flips);
  if (!dx) return {};
  return {dx, flips ? InGroups(b, GroupedProduct::kOuter, b.upstream(), b[0])
                    : InGroups(b, GroupedProduct::kOuter, b[0], b.upstream())};
}

Expr GroupedMatMul(const Call& call) {
  const Expr x = call[0];
  const Expr w = call[1];
  const Expr choices = call[2];
  const bool flips = call.Bool("transpose_b");
  Require(x.rank() == 2 && w.rank() == 3 && choices.rank() == 2 && choices.dim(0) == x.dim(0) &&
              w.dim(flips ? 2 : 1) == x.dim(1),
          "expected x [tokens, k], w ", flips ? "[groups, n, k]" : "[groups, k, n]",
          " and groups [tokens, choices], but there are ", ToString(x), ", ", ToString(w), " and ",
          ToString(choices));
  const int64_t n = w.dim(flips ? 1 : 2);
  Require(!call[3] || call[3].shape() == Shape{w.dim(0), n}, "the bias must be [", w.dim(0), ",", n,
          "], but is ", call[3] ? ToString(call[3]) : "");
  const Shape shape = {x.dim(0), choices.dim(1), n};
  CheckShape(shape);
  if (ElementCount(shape) == 0) return Full(x, {x.dtype(), shape}, 0);
  Require(w.dim(0) > 0, "w is ", ToString(w), ", which has no group to choose");
  const Expr groups = CheckedUpTo(Reshape(choices, {-1}), w.dim(0) - 1, "group");
  const Expr rows = Reshape(BroadcastTo(ExpandDims(x, 1), WithSize(shape, 2, x.dim(1))),
                            {groups.size(), x.dim(1)});
  const Expr y = x.size() == 0 ? Full(x, {x.dtype(), {groups.size(), n}}, 0)
                               : Apply("rows_by_groups", {rows, w, groups}, call.attrs());
  return Reshape(call[3] ? y + Gather(call[3], groups, 0) : y, shape);
}

}  // namespace

void AddExpertsOps(OpRegistry& registry) {
  registry.Add({
      .name = "rows_by_groups",
      .doc = "Each row of x times the matrix of its group; see primitives::GroupedProduct.",
      .inputs = {"x", "matrices", Index("groups")},
      .attrs = {{"transpose_b", false}},
      .internal = true,
      .expand = ByEveryMatrix,
      .fast = ByOwnMatrix,
      .fast_bp = ByOwnMatrixBp,
  });
  registry.Add({
      .name = "grouped_matmul",
      .doc = "y[t, c] = x[t] w[g] + bias[g], where g is groups[t, c]. x is [tokens, k], and w is "
             "[groups, k, n], or with transpose_b [groups, n, k]. A group that does not exist is "
             "refused.",
      .inputs = {"x", Weight("w", Port::kRightFactor), Index("groups"), Optional(Weight("bias"))},
      .attrs = {{"transpose_b", false}},
      .expand = GroupedMatMul,
      .samples = {"[2,2]{1,2,3,4} [2,2,1]{1,1,10,0} int64[2,2]{1,0,1,1} [2,1]{0,5} "
                  "-> [2,2,1]{15,3,35,35} <- [2,2]{11,1,20,0} [2,2,1]{1,2,7,10} _ [2,1]{1,3}",
                  "[5,3] [4,2,3] int32[5,2]~0..2 transpose_b=true", "[0,3] [2,3,2] int64[0,1]",
                  "[2,0] [2,0,3] int64[2,1]{1,0} [2,3]"},
      .rejects = {{"[2,3] [2,4,3] int64[2,1]~0..1", "w [groups, k, n]"},
                  {"[1,1] [2,1,1] int64[1,1]{-1}", "group -1 is out of range"}},
  });
}

}  // namespace flatgrad::ops
