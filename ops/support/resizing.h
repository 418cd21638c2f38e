// Resizing, one axis at a time: a gather for the nearest element, else a sparse linear map.
#pragma once

#include "ops/language/expr.h"
#include "ops/primitives/resample.h"

namespace flatgrad::ops {

// Refuses a size that the axis cannot get. `width` is the size before it was rounded.
primitives::ResizedAxis Resized(Expr x, int64_t axis, double size, double width);

// Integers are rounded.
Expr ResizeAxes(Expr x, const primitives::Interpolation& how,
                std::vector<primitives::ResizedAxis> axes);

}  // namespace flatgrad::ops
