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

using primitives::Combine;

// The operands of primitives::CombineLeaves.
struct Forest {
  explicit Forest(const Call& call) {
    const Expr x = StopGradient(call[0].rank() == 1 ? ExpandDims(call[0], 0) : call[0]);
    const Expr leaves = call[4];
    Require(x.rank() == 2 && leaves.rank() == 2, "x ", ToString(call[0]), " and leaves ",
            ToString(leaves), " must be [rows, features] and [leaves, targets].");
    Require(call[1].shape() == Shape{call[2].size(), kBranchColumns}, "branches are ",
            ToString(call[1]), ", but must have ", kBranchColumns, " numbers for each of ",
            call[2].size(), " splits.");
    constexpr Combine kAggregates[] = {Combine::kAdd, Combine::kMinimum, Combine::kMaximum};
    how = {kAggregates[call.Choice("aggregate", {"SUM", "MIN", "MAX"})], leaves.dim(1)};
    operands = {Widened(ToFloats(x)), AsIndices(call[1]), Cast(call[2], kFloat64),
                AsIndices(call[3]), leaves};
    if (!call[5]) return;
    how.targets = call.Int("target_count");
    Require(call[5].shape() == Shape{leaves.dim(0)} && leaves.dim(1) == 1 && how.targets > 0,
            "targets ", ToString(call[5]), " and leaves ", ToString(leaves),
            " must be [leaves] and [leaves, 1], and target_count must be positive.");
    operands.push_back(AsIndices(call[5]));
  }

  Expr Finished(Expr combined) const {
    if (how.combine == Combine::kAdd) return combined;
    return Where(Equal(Abs(combined), HUGE_VAL), 0, combined);
  }

  primitives::CombineLeaves how;
  Exprs operands;
};

// It holds the leaf of each row in each tree, which the gradient needs.
Expr TreeEnsemble(const Call& call) {
  const Forest forest(call);
  const auto [combine, targets] = forest.how;
  const Expr leaves = call[4];
  const Expr found =
      Emit(primitives::FindLeaves{leaves.dim(0)}, ExprSpan(forest.operands).first(4))[0];
  if (!call[5] && combine == Combine::kAdd) {
    const Taps taps = {found, Full(leaves, {leaves.dtype(), found.shape()}, 1)};
    return Squeeze(Blend(ExpandDims(leaves, 0), taps), 0);
  }
  const Expr reached = Gather(leaves, Squeeze(found, 0), 0);
  if (!call[5])
    return forest.Finished((combine == Combine::kMinimum ? Min : Max)(reached, {1}, false));
  const Shape shape = {found.dim(1), targets};
  const Expr start =
      Full(leaves, {leaves.dtype(), shape}, primitives::CombineLeaves::StartOf(combine));
  const Expr places = Gather(forest.operands[5], Squeeze(found, 0), 0);
  return forest.Finished(Reshape(
      Put(LineByLine(start, 1), LineByLine(places, 1), LineByLine(reached, 1), combine), shape));
}

Expr FastTreeEnsemble(const Call& call) {
  const Forest forest(call);
  return forest.Finished(Emit(forest.how, forest.operands)[0]);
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
             "leaf can leave a target out. With targets, each leaf is one number for its own "
             "among target_count.",
      .inputs = {Untyped("x"), Index("branches"), Untyped("splits"), Index("roots"), "leaves",
                 Optional(Index("targets"))},
      .attrs = {{"aggregate", "SUM"}, OptionalAttr("target_count", AttrType::kInt)},
      .expand = TreeEnsemble,
      .fast = FastTreeEnsemble,
      .samples =
          {"[3,2]{0,5,2,nan,2,1} int64[2,5]{0,0,0,-1,1,1,3,1,-2,-3} [2]{1,3} int64[2]{0,-1} "
           "[3,1]{1,2,4} kink -> [3,1]{2,3,5} <- [3,2]{0,0,0,0,0,0} _ [2]{0,0} _ [3,1]{4,1,1}",
           "[1,1]{0} int64[0,5] [0] int64[2]{-1,-2} [2,2]{1,inf,3,inf} "
           R"(aggregate="MIN" kink -> [1,2]{1,0})",
           "[2,1]{0,2} int64[1,5]{0,1,0,-1,-2} [1]{1} int64[2]{0,-3} [3,1]{1,2,4} int64[3]{0,2,2} "
           "target_count=3 kink -> [2,3]{1,0,4,0,0,6} <- [2,1]{0,0} _ [1]{0} _ [3,1]{1,1,2}",
           "[1,1]{0} int64[0,5] [0] int64[2]{-1,-2} [2,1]{-3,-1} int64[2]{1,1} target_count=2 "
           R"(aggregate="MAX" -> [1,2]{0,-1})"},
      .rejects = {{"[1,1] int64[1,5]{0,0,0,0,0} [1] int64[1]{0} [1,1]", "cycle"},
                  {"[1,1] int64[1,5]{1,0,0,-1,-1} [1] int64[1]{0} [1,1]", "feature 1"},
                  {"[1,1] int64[1,5]{0,0,0,-2,-2} [1] int64[1]{0} [1,1]", "leaf 1"}},
  });
}

}  // namespace flatgrad::ops
