// The primitives beneath the ops. These have no gradient, so those that give floats belong in the
// `expand` of an op that has a `bp`, or in `fast` and `fast_bp`. Everything else is written in ops
// (expr.h).
#pragma once

#include "ops/language/op.h"
#include "ops/primitives/element_op.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::ops {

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

// There is at least one input, and none is left out. Equal uses merge, so a partner reaches the
// extra results of its forward primitive by emitting that again.
Exprs EmitPrimitive(std::shared_ptr<const Primitive> primitive, ExprSpan inputs);
Exprs Emit(HasReference auto primitive, ExprSpan inputs) {
  return EmitPrimitive(Primitive::Of(std::move(primitive)), inputs);
}

// Whether the back end has a fused primitive for operands like `first`.
bool SupportsPrimitive(const Primitive& fused, Expr first);
bool Supports(HasReference auto fused, Expr first) {
  return SupportsPrimitive(*Primitive::Of(std::move(fused)), first);
}

}  // namespace flatgrad::ops
