// Lists of axes.
#pragma once

#include <algorithm>

#include "ops/language/expr.h"

namespace flatgrad::ops {

// The axes of x that are not among `axes`, in order. All count from 0.
inline Ints OtherAxes(Expr x, IntSpan axes) {
  Ints others;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) others.push_back(axis);
  }
  return others;
}

}  // namespace flatgrad::ops
