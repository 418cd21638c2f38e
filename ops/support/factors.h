// What the factorisations and the solvers share.
#pragma once

#include <cfloat>

#include "ops/language/expr.h"
#include "ops/primitives/factorise.h"

namespace flatgrad::ops {

// The results of the primitive for matrices `a`, which it is handed transposed. Those of an empty a
// are zeros, and have no elements unless they are full. There is no gradient.
Exprs Factor(const primitives::Factorise& how, Expr a);

inline double EpsilonOf(Expr x) { return x.dtype() == kFloat32 ? FLT_EPSILON : DBL_EPSILON; }

// The x with a x = b, where only one triangle of a is read, and perhaps not its diagonal.
Expr SolveTriangle(Expr a, Expr b, bool lower, bool unit = false);
// The x with a' x = b, which is not finite if a is singular.
Expr SolveFlipped(Expr a, Expr b);

// Each matrix's rows in the order of `rows` [..., n], and the way back.
Expr TakeRows(Expr x, Expr rows);
Expr PlaceRows(Expr x, Expr rows);

}  // namespace flatgrad::ops
