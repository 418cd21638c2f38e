#include "ops/primitives/strides.h"

#include <algorithm>
#include <cstdlib>

namespace flatgrad::ops {

Ints CanonicalDenseStrides(IntSpan shape) {
  Ints strides = DenseStrides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

Traversal Coalesce(IntSpan shape, IntSpan strides) {
  Traversal walk;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (!walk.sizes.empty() && walk.strides.back() == strides[axis] * shape[axis]) {
      walk.sizes.back() *= shape[axis];
      walk.strides.back() = strides[axis];
    } else {
      walk.sizes.push_back(shape[axis]);
      walk.strides.push_back(strides[axis]);
    }
  }
  return walk;
}

std::optional<Ints> ReshapedStrides(IntSpan shape, IntSpan strides, IntSpan to) {
  Traversal walk = Coalesce(shape, strides);
  Ints result(to.size());
  for (size_t axis = to.size(); axis-- > 0;) {
    if (to[axis] == 1) continue;
    if (walk.sizes.back() % to[axis] != 0) return std::nullopt;
    result[axis] = walk.strides.back();
    walk.strides.back() *= to[axis];
    walk.sizes.back() /= to[axis];
    if (walk.sizes.back() == 1) {
      walk.sizes.pop_back();
      walk.strides.pop_back();
    }
  }
  return result;
}

Ints MemoryOrder(IntSpan strides) {
  Ints order = Iota(std::ssize(strides));
  Ints moving;
  for (const int64_t axis : order) {
    if (strides[axis] != 0) moving.push_back(axis);
  }
  Ints sorted = moving;
  std::ranges::sort(sorted, {},
                    [&](int64_t axis) { return std::pair(-std::abs(strides[axis]), axis); });
  for (size_t i = 0; i < moving.size(); ++i) order[moving[i]] = sorted[i];
  return order;
}

Ints BroadcastStrides(IntSpan shape, IntSpan strides, IntSpan to) {
  Ints result(to.size());
  const size_t lead = to.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) result[lead + axis] = strides[axis];
  }
  return result;
}

int64_t BroadcastSource(IntSpan shape, IntSpan to, int64_t index) {
  int64_t source = 0;
  for (int64_t back = 1, stride = 1; back <= std::ssize(shape); stride *= shape.end()[-back++]) {
    source += index % shape.end()[-back] * stride;
    index /= to.end()[-back];
  }
  return source;
}

}  // namespace flatgrad::ops
