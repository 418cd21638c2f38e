// Sums of squares for norms. The squares of float32 overflow from 2e19 and vanish under 4e-23,
// long before their root does, so they are taken and summed in float64, and the result stays so.
#pragma once

#include "ops/language/expr.h"

namespace flatgrad::ops {

// The axes stay, with size 1.
inline Expr SumOfSquares(Expr x, IntSpan axes) {
  return Apply("wide_sum_of_squares", {x}, {{"axes", Ints(axes.begin(), axes.end())}});
}

inline Expr MeanOfSquares(Expr x, IntSpan axes) {
  const int64_t count = ElementCount(Permuted(x.shape(), x.Axes(axes)));
  return SumOfSquares(x, axes) / static_cast<double>(count);
}

// The root, with a gradient of 0 at 0.
inline Expr RootOf(Expr squares) { return Where(Equal(squares, 0), 0, Sqrt(squares)); }

}  // namespace flatgrad::ops
