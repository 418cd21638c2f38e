// Non-maximum suppression of boxes.
#pragma once

#include <algorithm>

#include "ops/primitives/order.h"

namespace flatgrad::primitives {

// Boxes [batch, count, 4], each its two lower coordinates and then its two upper ones; scores
// [batch, classes, count]; the most overlap; [a score to exceed] -> the int64 boxes [batch,
// classes, most] that no better one hides, from the best on, and then -1s. Scores rank as in
// order.h.
struct Suppress {
  int64_t most;

  const char* name() const { return "suppress"; }
  Attrs Parameters() const { return {{"most", most}}; }
  double Flops(TypeSpan inputs) const { return 256 * static_cast<double>(inputs[1].size()); }
  Types Infer(TypeSpan inputs) const { return {{kInt64, WithSize(inputs[1].shape, 2, most)}}; }

  void Reference(const Arrays& arrays) const {
    const Shape& shape = arrays.input_types[1].shape;
    const int64_t count = shape[2];
    VisitFloat(arrays.input_types[0].dtype, [&]<typename T>(T) {
      for (int64_t line = 0; line < shape[0] * shape[1]; ++line) {
        const T* boxes = arrays.input<T>(0) + line / shape[1] * count * 4;
        const T* scores = arrays.input<T>(1) + line * count;
        const Ints order =
            StableOrder(count, [&](int64_t a, int64_t b) { return IsBelow(scores[b], scores[a]); });
        int64_t* first = arrays.output<int64_t>(0) + line * most;
        int64_t* next = first;
        for (const int64_t box : order) {
          const auto hides = [&](int64_t kept) {
            return IntersectionOverUnion(boxes + 4 * kept, boxes + 4 * box) > *arrays.input<T>(2);
          };
          if (next == first + most) break;
          const bool counts = arrays.input_types.size() < 4 || scores[box] > *arrays.input<T>(3);
          if (counts && std::none_of(first, next, hides)) *next++ = box;
        }
        std::fill(next, first + most, -1);
      }
    });
  }

  template <typename T>
  static T IntersectionOverUnion(const T* a, const T* b) {
    const auto shared = [&](int axis) {
      return std::max(std::min(a[axis + 2], b[axis + 2]) - std::max(a[axis], b[axis]), T{0});
    };
    const auto area = [](const T* box) { return (box[2] - box[0]) * (box[3] - box[1]); };
    const T both = shared(0) * shared(1);
    return both > 0 ? both / (area(a) + area(b) - both) : 0;
  }
};

}  // namespace flatgrad::primitives
