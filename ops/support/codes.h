// What the families that take unsigned integers apart into their bits share.
#pragma once

#include "ops/language/expr.h"

namespace flatgrad::ops {

// To the left, or to the right by a negative count.
inline Expr Shifted(Expr x, int count) {
  if (count == 0) return x;
  return Apply(count > 0 ? "shift_bits" : "rshift_bits", {x, Scalar(x, std::abs(count))});
}

// For a count under 64.
inline Expr LowBits(Expr x, int count) {
  const auto mask = static_cast<int64_t>((uint64_t{1} << count) - 1);
  return Apply("bitwise_and", {x, Cast(IntConstant(x, mask), x.dtype())});
}

// The 8 / bits codes in each byte, from its lowest bits up, along a new axis.
inline Expr CodesOfBytes(Expr bytes, int bits, int axis) {
  const Expr each = ExpandDims(bytes, axis);
  const Expr places = ArangeAlong(bytes, 8 / bits, each.Axis(axis), each.rank(), kUInt8);
  return LowBits(Apply("rshift_bits", {each, places * bits}), bits);
}

}  // namespace flatgrad::ops
