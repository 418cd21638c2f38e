// Non-maximum suppression of boxes.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// Boxes [batch, count, 4], each its two lower coordinates and then its two upper ones; the int64
// candidates [batch, classes, count] from the best on; a threshold -> the candidates [batch,
// classes, most] that no better one hides. Both lists end in -1s.
struct Suppress {
  int64_t most;

  const char* name() const { return "suppress"; }
  Attrs Parameters() const { return {{"most", most}}; }
  double Flops(TypeSpan inputs) const { return 256 * static_cast<double>(inputs[1].size()); }
  Types Infer(TypeSpan inputs) const { return {{kInt64, WithSize(inputs[1].shape, 2, most)}}; }

  void Reference(const Arrays& arrays) const {
    Fill(arrays, 0, arrays.output_types[0].size() / most);
  }
  // The lists of some classes, which count through the whole batch.
  void Fill(const Arrays& arrays, int64_t begin, int64_t end) const {
    const int64_t classes = arrays.input_types[1].shape[1];
    const int64_t count = arrays.input_types[1].shape[2];
    VisitFloat(arrays.input_types[0].dtype, [&]<typename T>(T) {
      for (int64_t line = begin; line < end; ++line) {
        const T* boxes = arrays.input<T>(0) + line / classes * count * 4;
        int64_t* first = arrays.output<int64_t>(0) + line * most;
        int64_t* next = first;
        for (const int64_t box : IntSpan(arrays.input<int64_t>(1) + line * count, count)) {
          const auto hides = [&](int64_t kept) {
            return IntersectionOverUnion(boxes + 4 * kept, boxes + 4 * box) > *arrays.input<T>(2);
          };
          if (next == first + most) break;
          if (box >= 0 && std::none_of(first, next, hides)) *next++ = box;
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
