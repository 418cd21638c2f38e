#include "ops/primitives/primitive.h"

#include "base/refusal.h"

namespace flatgrad::ops {

bool Layout::IsDense() const {
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != stride) return size() == 0;
    stride *= shape[axis];
  }
  return true;
}

void RunControl::RefuseIfCancelled() const {
  // Relaxed: the flag publishes nothing.
  if (cancelled != nullptr && cancelled->load(std::memory_order_relaxed)) {
    RefuseWith(absl::StatusCode::kCancelled, "the run was cancelled");
  }
}

}  // namespace flatgrad::ops
