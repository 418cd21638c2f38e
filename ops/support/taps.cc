#include "ops/support/taps.h"

#include "ops/primitives/blend.h"

namespace flatgrad::ops {
namespace {

Expr JoinLastAxes(Expr x) {
  Shape shape(x.shape().begin(), x.shape().end() - 1);
  shape.back() *= x.dim(-1);
  return Reshape(x, shape);
}

}  // namespace

Taps TapsAt(Expr pixels, Expr weights, int64_t size) {
  const Expr inside = And(pixels >= 0, pixels < static_cast<double>(size));
  return {Cast(Where(inside, pixels, -1), kInt64), weights};
}

Taps LinearTaps(Expr positions, int64_t size) {
  const Expr at = ExpandDims(positions, -1);
  const Expr beyond = at - Floor(at);
  return TapsAt(Floor(at) + Arange(at, 2, at.dtype()), Concat({1 - beyond, beyond}, -1), size);
}

Taps Crossed(const Taps& earlier, const Taps& further, int64_t further_size) {
  const Expr row = ExpandDims(earlier.indices, -1);
  const Expr column = ExpandDims(further.indices, -2);
  const Expr indices =
      Where(Or(row < 0, column < 0), -1, row * static_cast<double>(further_size) + column);
  const Expr weights = ExpandDims(earlier.weights, -1) * ExpandDims(further.weights, -2);
  return {JoinLastAxes(indices), JoinLastAxes(weights)};
}

Expr Blend(Expr images, const Taps& taps) {
  return Apply("blend", {taps.indices, images, taps.weights},
               {{"part", static_cast<int>(primitives::BlendPart::kRows)}, {"size", images.dim(1)}});
}

}  // namespace flatgrad::ops
