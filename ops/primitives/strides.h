// Arithmetic on strided views. Internal.
#pragma once

#include <optional>

#include "graph/shape.h"

namespace flatgrad::ops {

// Row-major strides with 0 on axes of size 1, so that equal views have equal strides.
Ints CanonicalDenseStrides(IntSpan shape);

// The same elements in the same order, with no axis of size 1 and none that could merge with its
// neighbour.
struct Traversal {
  Ints sizes;
  Ints strides;
};
Traversal Coalesce(IntSpan shape, IntSpan strides);

// The strides that show the view in shape `to`, if no copy is needed.
std::optional<Ints> ReshapedStrides(IntSpan shape, IntSpan strides, IntSpan to);

// The permutation that puts the axes in the order in which they lie in memory. Axes with stride 0
// keep their places.
Ints MemoryOrder(IntSpan strides);

// The strides that show an array of `shape` and `strides` broadcast to `to`.
Ints BroadcastStrides(IntSpan shape, IntSpan strides, IntSpan to);
// Which element of a dense array of `shape` becomes element `index` of its broadcast to `to`.
int64_t BroadcastSource(IntSpan shape, IntSpan to, int64_t index);

}  // namespace flatgrad::ops
