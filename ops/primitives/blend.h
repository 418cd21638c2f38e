// Weighted sums of a table's rows, which is what sampling an image between its pixels comes to.
//
// A table is [batch, size, width], int64 indices and weights are [batch, count, taps], and rows are
// [batch, count, width]. Each of the three is a derivative of one sum, that of
// rows[b, i, c] * weights[b, i, t] * table[b, indices[b, i, t], c]. A tap whose index is outside
// the table adds nothing.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

enum class BlendPart : uint8_t { kTable, kWeights, kRows };

struct Blending {
  // Calls visit(row, tap, entry) for the taps of these rows that lie inside the table. All three
  // count through the whole batch.
  template <typename Visit>
  void ForEachTap(const int64_t* indices, int64_t begin, int64_t end, const Visit& visit) const {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first_entry = row / count * size;
      for (int64_t tap = row * taps; tap < (row + 1) * taps; ++tap) {
        if (indices[tap] >= 0 && indices[tap] < size) visit(row, tap, first_entry + indices[tap]);
      }
    }
  }

  DType dtype;  // float32 or float64.
  int64_t batch;
  int64_t size;
  int64_t width;
  int64_t count;
  int64_t taps;
};

// indices, and the two other parts in their order -> `part`
struct Blend {
  BlendPart part;
  int64_t size;

  const char* name() const { return "blend"; }
  Attrs Parameters() const { return {{"part", static_cast<int>(part)}, {"size", size}}; }
  double Flops(TypeSpan inputs) const {
    return 16 * static_cast<double>(inputs[0].size()) * static_cast<double>(SizesOf(inputs).width);
  }
  Types Infer(TypeSpan inputs) const {
    const Blending x = SizesOf(inputs);
    return {{x.dtype,
             {x.batch, part == BlendPart::kTable ? size : x.count,
              part == BlendPart::kWeights ? x.taps : x.width}}};
  }

  Blending SizesOf(TypeSpan inputs) const {
    const Shape& taps = inputs[0].shape;
    return {inputs[1].dtype, taps[0], size, inputs[part == BlendPart::kTable ? 2 : 1].shape[2],
            taps[1],         taps[2]};
  }

  void Reference(const Arrays& arrays) const {
    const Blending x = SizesOf(arrays.input_types);
    const auto computed = static_cast<int>(part);
    VisitFloat(x.dtype, [&]<typename T>(T) {
      std::fill_n(arrays.output<T>(0), arrays.output_types[0].size(), 0);
      x.ForEachTap(arrays.input<int64_t>(0), 0, x.batch * x.count,
                   [&](int64_t row, int64_t tap, int64_t entry) {
                     for (int64_t c = 0; c < x.width; ++c) {
                       const int64_t at[] = {entry * x.width + c, tap, row * x.width + c};
                       arrays.output<T>(0)[at[computed]] +=
                           arrays.input<T>(1)[at[computed == 0 ? 1 : 0]] *
                           arrays.input<T>(2)[at[computed == 2 ? 1 : 2]];
                     }
                   });
    });
  }
};

}  // namespace flatgrad::primitives
