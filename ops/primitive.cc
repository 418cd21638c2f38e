#include "flatgrad/ops/primitive.h"

namespace flatgrad::ops {

bool Layout::IsDense() const {
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != stride) return size() == 0;
    stride *= shape[axis];
  }
  return true;
}

}  // namespace flatgrad::ops
