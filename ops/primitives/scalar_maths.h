// What each element-wise primitive means, for one element in float64. Internal.
#pragma once

#include "backends/cpu/kernels/elementwise.h"

namespace flatgrad::runtime {

// `dtype` is the float type that the result will be rounded to. Comparisons give 0 or 1.
double ApplyToScalars(kernels::ElementOp op, DType dtype, double a, double b, double c);

}  // namespace flatgrad::runtime
