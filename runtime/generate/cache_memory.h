// The memory of one of a language model's caches, for one text. Internal.
#pragma once

#include "graph/tensor.h"

namespace flatgrad::runtime {

// It is [heads..., room, depth...], in which the text's rows come first or last, and zeros fill the
// rest.
//
// Rows that come last would all have to move for each new one. So the array slides along its memory
// instead: a head's new row takes the place of the first zeros of the next head.
class CacheMemory {
 public:
  // It starts with no room. `device` is null for the host, where one that `slides` always lies.
  CacheMemory(TensorType type, int token_axis, bool slides, const Device* device);

  const Tensor& array() const { return array_; }

  // Keeps the `length` rows that each head has.
  void Resize(int64_t room, int64_t length);
  // For one that slides, and has room for them.
  void Append(const Tensor& rows);

 private:
  int64_t room() const { return array_.shape()[token_axis_]; }
  void Show(TensorType type);

  int token_axis_;
  bool slides_;
  const Device* device_;
  int64_t heads_;
  int64_t row_elements_;
  Tensor memory_;      // As rows.
  int64_t start_ = 0;  // Of the array, in those.
  Tensor array_;
};

}  // namespace flatgrad::runtime
