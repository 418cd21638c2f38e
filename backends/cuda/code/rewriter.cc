#include "backends/cuda/code/rewriter.h"

namespace flatgrad::cuda {

Id Rewriter::Cast(Id x, DType dtype) const {
  if (builder.TypeOf(x).dtype == dtype) return x;
  return builder.Emit({.form = ops::Form::kCast, .inputs = {x}},
                      {{dtype, builder.TypeOf(x).shape}})[0];
}

Id Rewriter::Element(ops::ElementOp op, Id x, Id y) const {
  return builder.Element(op, {x, builder.Broadcast(y, builder.TypeOf(x).shape)});
}

Id Rewriter::Aligned(Id x) const {
  x = builder.Dense(x);
  const ops::Program::Value& value = builder.program().values[x];
  return value.offset * SizeOf(value.type.dtype) % Device::kOperandAlignment == 0 ? x
                                                                                  : builder.Copy(x);
}

Id Rewriter::Aligned(Id x, IntSpan order) const {
  return builder.Transpose(Aligned(builder.Transpose(x, order)), InversePermutation(order));
}

}  // namespace flatgrad::cuda
