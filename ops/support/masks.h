// The masks of attention. One is bool, and true where a query sees a key, or else a float that is
// added to the scores. It broadcasts to [..., queries, keys], and is false if there is none.
#pragma once

#include <limits>

#include "ops/language/expr.h"

namespace flatgrad::ops {

inline constexpr double kHidden = -std::numeric_limits<double>::infinity();

// The mask that also hides all but `visible`.
inline Expr Restricted(Expr mask, Expr visible) {
  if (!mask) return visible;
  return mask.dtype() == kBool ? And(mask, visible) : Where(visible, mask, kHidden);
}

inline Expr Masked(Expr scores, Expr mask) {
  if (!mask) return scores;
  return mask.dtype() == kBool ? Where(mask, scores, kHidden) : scores + mask;
}

// Keys or values [..., keys, depth], with zeros for those that a bool mask hides from every query.
// Such padding may hold NaN, which a weight of 0 would not stop.
inline Expr WithoutUnseenRows(Expr rows, Expr mask) {
  if (!mask || mask.dtype() != kBool) return rows;
  return Where(SwapAxes(Max(mask, {-2}, /*keep_dims=*/true), -1, -2), rows, 0);
}

// The weights of the keys, which are all 0 for a query that sees none.
inline Expr SoftmaxOrZeros(Expr scores) {
  const Expr blind = Equal(Max(StopGradient(scores), {-1}, /*keep_dims=*/true), kHidden);
  return Where(blind, 0, Softmax(Where(blind, 0, scores), -1));
}

}  // namespace flatgrad::ops
