// The steps that the pooling ops are made of, on channels-last images that are not empty. All are
// differentiable to any order.
#pragma once

#include "ops/language/registry.h"
#include "ops/support/windows.h"

namespace flatgrad::ops {

// The maxima, and for each the pixel of its image that it came from, or -1 for an empty window.
Exprs WindowMax(Expr x, const Window& window);
Expr WindowSum(Expr x, const Window& window);
// x at such winners, each of which lies in its window; 0 for a winner of -1.
Expr WindowPick(Expr x, Expr winners, const Window& window);

// The dtype of the winners among `pixels` elements like those of x. Refuses if it is too narrow.
DType WinnerType(Expr x, int64_t pixels);

// The internal ops behind these.
void AddPoolSteps(OpRegistry& registry);

}  // namespace flatgrad::ops
