// Finding values among keys, in time that grows with the sum of their counts and not the product.
#pragma once

#include "ops/language/expr.h"

namespace flatgrad::ops {

// For each element of x, the int64 position of the last of `keys` that equals it, or else the
// number of keys. They are a vector, in any order. Here a NaN equals a NaN.
Expr FindKeys(Expr keys, Expr x);

// Whether the two are equal, or both NaN.
Expr Matches(Expr x, Expr key);

}  // namespace flatgrad::ops
