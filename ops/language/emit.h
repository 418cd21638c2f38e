// The primitives beneath the ops. These have no gradient, so they belong in the `expand` of an op
// that has a `bp`, or in `fast` and `fast_bp`. Everything else is written in ops (expr.h).
#pragma once

#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/reduce.h"
#include "ops/language/op.h"

namespace flatgrad::ops {

struct Primitive;
using kernels::ElementOp;
using kernels::ReduceOp;

// Operands broadcast, and already have the dtype that `op` takes.
Expr EmitElement(ElementOp op, ExprSpan operands);
// The same as an op's whole expansion.
template <ElementOp kOp>
Expr Elementwise(const Call& call) {
  return EmitElement(kOp, call.inputs());
}
Expr EmitCast(Expr x, DType dtype);
// `axes` are distinct and counted from 0; they stay, with size 1. Any dtype but a 16-bit float.
Expr EmitReduce(ReduceOp op, Expr x, IntSpan axes);

// The caller has checked that the arguments fit.
Expr EmitReshape(Expr x, IntSpan shape);
Expr EmitTranspose(Expr x, IntSpan permutation);
Expr EmitBroadcast(Expr x, IntSpan shape);
Expr EmitSlice(Expr x, int axis, int64_t start, int64_t count, int64_t step);
Expr EmitConcat(ExprSpan pieces, int axis);

// A primitive with its own kernel. There is at least one input, and none is left out. Equal calls
// are merged, so a partner reaches the forward kernel's extra outputs by emitting it again.
Exprs Emit(const Primitive& primitive, ExprSpan inputs, absl::Span<const TensorType> outputs,
           Attrs attrs = {});

}  // namespace flatgrad::ops
