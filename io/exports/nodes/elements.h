// Element-wise work, casts and reductions (ops/primitives/element_op.h) as ONNX nodes. Internal.
#pragma once

#include "io/exports/nodes/builder.h"
#include "ops/primitives/element_op.h"

namespace flatgrad::exporting {

Value WriteElement(ops::ElementOp op, ValueSpan operands);
Value WriteCast(Value x, DType dtype);  // A float saturates an integer dtype, and NaN becomes 0.
Value WriteReduction(ops::ReduceOp op, Value x, IntSpan axes);

// In the same order as x, in a dtype that ONNX Runtime can sort. NaN becomes infinity.
Value SortKeys(Value x);
// The position of the first or last largest or smallest along an axis that stays. A NaN is both.
Value FindExtreme(Value x, int64_t axis, bool largest, bool last);

}  // namespace flatgrad::exporting
