// Ensembles of decision trees.
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/find_leaves.h"
#include "ops/support/indexing.h"
#include "ops/support/taps.h"

namespace flatgrad::ops {
namespace {

constexpr int64_t kBranchColumns = sizeof(primitives::FindLeaves::Branch) / sizeof(int64_t);

Expr TreeEnsemble(const Call& call) {
  const Expr x = call[0].rank() == 1 ? ExpandDims(call[0], 0) : call[0];
  const Expr leaves = call[4];
  Require(x.rank() == 2 && leaves.rank() == 2, "x ", ToString(call[0]), " and leaves ",
          ToString(leaves), " must be [rows, features] and [leaves, targets].");
  Require(call[1].shape() == Shape{call[2].size(), kBranchColumns}, "branches are ",
          ToString(call[1]), ", but must have ", kBranchColumns, " numbers for each of ",
          call[2].size(), " splits.");
  const Expr found =
      Emit(primitives::FindLeaves{leaves.dim(0)},
           {Cast(x, kFloat64), AsIndices(call[1]), Cast(call[2], kFloat64), AsIndices(call[3])})[0];
  if (const int aggregate = call.Choice("aggregate", {"SUM", "MIN", "MAX"}); aggregate != 0) {
    const Expr reached = Gather(leaves, Squeeze(found, 0), 0);
    const Expr extreme = aggregate == 1 ? Min(reached, {1}) : Max(reached, {1});
    return Where(Equal(Abs(extreme), HUGE_VAL), 0, extreme);
  }
  const Taps taps = {found, Full(x, {leaves.dtype(), found.shape()}, 1)};
  return Squeeze(Blend(ExpandDims(leaves, 0), taps), 0);
}

}  // namespace

void AddTreesOps(OpRegistry& registry) {
  registry.Add({
      .name = "tree_ensemble",
      .doc = "For each row of x, the sum over the trees of the row of leaves that it reaches. A "
             "branch is (feature, test, whether NaN passes, link if passed, link if not), and "
             "tests 0 to 5 hold the feature against its split by <=, <, >=, >, == and !=. A link "
             "or root names a branch, or as -1 - i leaf i. Only the leaves have a gradient. The "
             "aggregate may also be MIN or MAX, which gives 0 in place of an infinity, so that a "
             "leaf can leave a target out.",
      .inputs = {Untyped("x"), Index("branches"), Untyped("splits"), Index("roots"), "leaves"},
      .attrs = {{"aggregate", "SUM"}},
      .expand = TreeEnsemble,
      .samples =
          {"[3,2]{0,5,2,nan,2,1} int64[2,5]{0,0,0,-1,1,1,3,1,-2,-3} [2]{1,3} int64[2]{0,-1} "
           "[3,1]{1,2,4} kink -> [3,1]{2,3,5} <- [3,2]{0,0,0,0,0,0} _ [2]{0,0} _ [3,1]{4,1,1}",
           "[1,1]{0} int64[0,5] [0] int64[2]{-1,-2} [2,2]{1,inf,3,inf} "
           R"(aggregate="MIN" kink -> [1,2]{1,0})"},
      .rejects = {{"[1,1] int64[1,5]{0,0,0,0,0} [1] int64[1]{0} [1,1]", "cycle"},
                  {"[1,1] int64[1,5]{1,0,0,-1,-1} [1] int64[1]{0} [1,1]", "feature 1"},
                  {"[1,1] int64[1,5]{0,0,0,-2,-2} [1] int64[1]{0} [1,1]", "leaf 1"}},
  });
}

}  // namespace flatgrad::ops
