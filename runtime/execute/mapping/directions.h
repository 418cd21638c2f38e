// The directions in which a Jacobian is taken, and its way back from the results. Internal.
//
// Where samples do not meet, the Jacobian between two batches is zero but for one block for each
// sample. One direction then serves the same element of every sample. Whether that holds is not
// guessed: each run also takes a few directions that are random on some samples and zero on the
// rest, and the rest must get exact zeros from them.
#pragma once

#include "ops/language/expr.h"

namespace flatgrad::runtime {

// For each element of x, an array like x with a one there and zeros elsewhere.
ops::Expr UnitDirections(ops::Expr x);

// One direction for each element of a sample of x, and then those of the test. There are none
// unless that saves work, and x and the `others` have one count of samples on their first axis.
ops::Expr SharedDirections(ops::Expr x, ops::ExprSpan others);

// What UnitDirections would give, from the `stacks` that SharedDirections gave. Nothing if the
// samples meet, or if there were no such directions.
ops::Exprs AsFromUnitDirections(ops::Expr x, ops::ExprSpan stacks);

}  // namespace flatgrad::runtime
