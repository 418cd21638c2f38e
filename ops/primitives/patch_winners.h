// The largest pixels in rectangles of an image.
#pragma once

#include "ops/primitives/order.h"

namespace flatgrad::primitives {

// Pixels [count, channels] of float32 or float64, in rows of `width`; int64 patches [patches, 3],
// each its first pixel, its rows and its columns -> the int64 pixel [patches, channels] that first
// holds each channel's maximum. A NaN wins. A patch is not empty, and one that leaves the image is
// refused.
struct PatchWinners {
  int64_t width;

  const char* name() const { return "patch_winners"; }
  Attrs Parameters() const { return {{"width", width}}; }
  double Flops(TypeSpan inputs) const { return 256 * static_cast<double>(Infer(inputs)[0].size()); }
  Types Infer(TypeSpan inputs) const {
    return {{kInt64, {inputs[1].shape[0], inputs[0].shape[1]}}};
  }

  void RequireInside(const int64_t* patch, int64_t pixels) const {
    const auto [first, rows, columns] = std::tuple(patch[0], patch[1], patch[2]);
    Require(first >= 0 && rows > 0 && rows <= pixels / width && columns > 0 && columns <= width &&
                first <= pixels - (rows - 1) * width - columns,
            "a patch leaves the image");
    Require(rows * width <= std::numeric_limits<int32_t>::max(), "a bin spans over 2^31 pixels");
  }

  void Reference(const Arrays& arrays) const {
    const Shape& x = arrays.input_types[0].shape;
    for (int64_t i = 0, count = arrays.output_types[0].size(); i < count; ++i) {
      const int64_t* patch = arrays.input<int64_t>(1) + i / x[1] * 3;
      const auto value = [&](int64_t pixel) { return arrays.Get(0, pixel * x[1] + i % x[1]); };
      int64_t& best = arrays.output<int64_t>(0)[i] = patch[0];
      RequireInside(patch, x[0]);
      for (int64_t at = 0; at < patch[1] * patch[2]; ++at) {
        const int64_t pixel = patch[0] + at / patch[2] * width + at % patch[2];
        if (IsBelow(value(best), value(pixel))) best = pixel;
      }
    }
  }
};

}  // namespace flatgrad::primitives
