// Reads flat images between their pixels.
#pragma once

#include <cmath>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// Images [batch, channels, height, width] of fewer than 2^24 pixels; rows and columns [batch,
// count]
// -> [batch, channels, count]: the four pixels around each point, weighted by how near they are.
// One outside the image adds nothing.
struct Bilinear {
  const char* name() const { return "bilinear"; }
  double Flops(TypeSpan inputs) const { return 128 * static_cast<double>(Infer(inputs)[0].size()); }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[0].dtype, {inputs[0].shape[0], inputs[0].shape[1], inputs[1].shape[1]}}};
  }

  void Reference(const Arrays& arrays) const {
    const Shape& x = arrays.input_types[0].shape;
    const int64_t count = arrays.input_types[1].shape[1];
    for (int64_t at = 0; at < x[0] * x[1] * count; ++at) {
      const int64_t point = at / count / x[1] * count + at % count;
      const double y0 = arrays.Get(1, point);
      const double x0 = arrays.Get(2, point);
      double sum = 0;
      for (const double row : {std::floor(y0), std::floor(y0) + 1}) {
        for (const double column : {std::floor(x0), std::floor(x0) + 1}) {
          if (!(row >= 0 && row < x[2] && column >= 0 && column < x[3])) continue;
          sum +=
              (1 - std::abs(y0 - row)) * (1 - std::abs(x0 - column)) *
              arrays.Get(0, at / count * x[2] * x[3] + static_cast<int64_t>(row * x[3] + column));
        }
      }
      arrays.Set(0, at, sum);
    }
  }
};

}  // namespace flatgrad::primitives
