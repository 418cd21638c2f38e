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
  enum Kind : uint8_t {
    kWritten,   // By the run that reads it. Its rows come first.
    kSliding,   // Its rows come last, and it lies on the host.
    kReplaced,  // A state, which has no rows.
  };

  // It starts with no room. `device` is null for the host.
  CacheMemory(TensorType type, int token_axis, Kind kind, const Device* device);

  bool is_written() const { return kind_ == kWritten; }
  const Tensor& array() const { return array_; }

  // Keeps the `length` rows that each head has.
  void Resize(int64_t room, int64_t length);
  // What a run gave for `count` tokens, for which it has room. It may leave other memory in the
  // place of that, for the next run to write.
  void Take(Tensor& given, int64_t count);

 private:
  int64_t room() const { return array_.shape()[token_axis_]; }
  void Show(TensorType type);

  int token_axis_;
  Kind kind_;
  const Device* device_;
  int64_t heads_;
  int64_t row_elements_;
  Tensor memory_;      // As rows.
  int64_t start_ = 0;  // Of the array, in those.
  Tensor array_;
};

}  // namespace flatgrad::runtime
