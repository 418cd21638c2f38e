// One place of each line's sorted order, found without sorting it.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// float32 [lines, 1, size, 1], with a size below 2^32 -> the int64 position [lines, 1, 1, 1] that a
// ranking from the smallest (order.h) has at `place`.
struct SelectPlace {
  static constexpr bool kFused = true;
  int64_t place;

  const char* name() const { return "select_place"; }
  Attrs Parameters() const { return {{"place", place}}; }
  double Flops(TypeSpan inputs) const { return 256 * static_cast<double>(inputs[0].size()); }
  Types Infer(TypeSpan inputs) const { return {{kInt64, WithSize(inputs[0].shape, 2, 1)}}; }

  void Reference(const Arrays& arrays) const {
    const int64_t size = arrays.input_types[0].shape[2];
    std::vector<uint64_t> keys(size);
    for (int64_t line = 0; line < arrays.output_types[0].size(); ++line)
      arrays.output<int64_t>(0)[line] =
          Find(arrays.input<float>(0) + line * size, size, keys.data());
  }

  // A key is an element's bits, made to order as it does, and then its position.
  int64_t Find(const float* line, int64_t size, uint64_t* keys) const {
    for (int64_t i = 0; i < size; ++i) {
      const auto bits = std::bit_cast<int32_t>(line[i] + 0.0F);  // The two zeros are equal.
      const uint32_t key = std::isnan(line[i]) ? ~0U : bits ^ ((bits >> 31) | INT32_MIN);
      keys[i] = uint64_t{key} << 32 | i;
    }
    std::nth_element(keys, keys + place, keys + size);
    return static_cast<uint32_t>(keys[place]);
  }
};

}  // namespace flatgrad::primitives
