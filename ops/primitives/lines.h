// Work along axis 2 of an array [batch, outer, size, inner].
#pragma once

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

struct Lines {
  static Lines Of(const TensorType& x) {
    return {x.dtype, x.shape[0] * x.shape[1], x.shape[2], x.shape[3]};
  }

  // Where element i of a line lies, if lines are `length` long.
  int64_t At(int64_t line, int64_t i, int64_t length) const {
    return (line / inner * length + i) * inner + line % inner;
  }

  DType dtype;
  int64_t outer;
  int64_t size;
  int64_t inner;
};

}  // namespace flatgrad::primitives
