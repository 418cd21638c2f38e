// What each element-wise op means, for one element. Internal.
#pragma once

#include "graph/dtype.h"
#include "ops/primitives/element_op.h"

namespace flatgrad::ops {

// `dtype` is the operands', to which the result is then cast. Comparisons give 0 or 1.
double ApplyToScalars(ElementOp op, DType dtype, double a, double b, double c);
int64_t ApplyToScalars(ElementOp op, DType dtype, int64_t a, int64_t b, int64_t c);

[[noreturn]] void RefuseDivisionByZero();

}  // namespace flatgrad::ops
