// Rounds float32 to 8-bit integers, with one scale and one zero point for the whole tensor.
#pragma once

#include <cmath>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// x, scale, zero point -> round(x / scale) + zero point, cast to the zero point's dtype.
struct Quantize {
  const char* name() const { return "quantize"; }
  Types Infer(TypeSpan inputs) const { return {{inputs[2].dtype, inputs[0].shape}}; }

  void Reference(const Arrays& arrays) const {
    const float scale = *arrays.input<float>(1);
    const double zero = arrays.Get(2, 0);
    for (int64_t i = 0, count = arrays.input_types[0].size(); i < count; ++i)
      arrays.Set(0, i, std::nearbyint(arrays.input<float>(0)[i] / scale) + zero);
  }
};

}  // namespace flatgrad::primitives
