// Vector loops that compare elements of any dtype by their keys. A key is a signed integer of the
// element's width, and the element with the least key comes first.
#pragma once

#include <cstddef>
#include <cstdint>

#include "graph/dtype.h"

namespace flatgrad::kernels {

// Both zeros have one key, and so have all NaNs.
struct KeyOrder {
  DType dtype;
  bool descending;
  bool nan_first;  // Or else last.
};

struct KeyLoops {
  // Of `count` adjacent elements, as are the next two.
  void (*convert)(KeyOrder order, const std::byte* x, int64_t count, int64_t* keys);
  int64_t (*least)(KeyOrder order, const std::byte* x, int64_t count);
  // The first position whose key is at most `bar`, or else `count`.
  int64_t (*find)(KeyOrder order, const std::byte* x, int64_t count, int64_t bar);
  // For each column, the least key and the first or last row that has it. Rows are `step` elements
  // apart, and there are from 1 to 127, which a key of any width can count.
  void (*least_of_columns)(KeyOrder order, const std::byte* x, int64_t step, int64_t rows,
                           int64_t columns, bool last, int64_t* keys, int64_t* places);
};

const KeyLoops& FindKeyLoops(DType dtype);

}  // namespace flatgrad::kernels
