// The uniform numbers beneath every random op, whose last operand is its key.
#pragma once

#include "ops/language/emit.h"
#include "ops/primitives/random_units.h"

namespace flatgrad::ops {

// In [0, 1), in `type`, or in float32 for a narrower one. Each has 24 random bits.
inline Expr Units(const Call& call, const TensorType& type, int stream = 0) {
  Expr key = call[call.op().inputs.size() - 1];
  if (!key) key = call.Constant(Tensor::Scalar(kInt64, 0));
  Require(key.size() == 1 || key.size() == 3,
          "the key must be one integer, or three for part of a batch, but is ", ToString(key));
  const Expr units =
      Emit(primitives::RandomUnits{call.Int("seed"), stream, type.shape}, {Cast(key, kInt64)})[0];
  return Cast(units, type.dtype == kFloat64 ? kFloat64 : kFloat32) * 0x1p-24;
}

// The same in float64, with 48.
inline Expr FineUnits(const Call& call, const Shape& shape) {
  return Units(call, {kFloat64, shape}) + Units(call, {kFloat64, shape}, 1) * 0x1p-24;
}

}  // namespace flatgrad::ops
