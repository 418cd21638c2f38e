// A number that an op takes either as an operand or as an attribute.
#pragma once

#include "ops/language/op.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {

// Appends both. The operand keeps its dtype, so that it does not widen the others.
inline Op WithSetting(Op op, const char* name) {
  op.inputs.push_back(Optional(Setting(Untyped(name))));
  op.attrs.push_back(OptionalAttr(name, AttrType::kFloat));
  return op;
}

// A scalar in the dtype of the first operand.
inline Expr NumberFrom(const Call& call, size_t index, const char* name) {
  if (call[index]) return Cast(AsScalar(call[index], name), call[0].dtype());
  return Scalar(call[0], call.Float(name));
}

}  // namespace flatgrad::ops
