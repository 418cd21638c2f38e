// Borders that repeat an array's own elements.
#pragma once

#include <algorithm>
#include <cstring>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

enum class PadMode : uint8_t { kConstant, kReflect, kEdge, kWrap, kSymmetric };

// The element that position `at`, inside or outside an axis, copies. The mode is not kConstant.
inline int64_t PaddingSource(PadMode mode, int64_t at, int64_t size) {
  if (at >= 0 && at < size) return at;
  if (mode == PadMode::kEdge || size == 1) return std::clamp<int64_t>(at, 0, size - 1);
  const int64_t period = mode == PadMode::kWrap      ? size
                         : mode == PadMode::kReflect ? 2 * size - 2
                                                     : 2 * size;
  const int64_t phase = (at % period + period) % period;
  return phase < size ? phase : period - phase - (mode == PadMode::kSymmetric ? 1 : 0);
}

// x [images, rows, columns, inner] of any dtype, not empty -> each image with a border
struct AddBorder {
  PadMode mode;
  int64_t top;
  int64_t left;
  int64_t bottom;
  int64_t right;

  const char* name() const { return "add_border"; }
  Attrs Parameters() const {
    return {{"mode", static_cast<int>(mode)}, {"pads", Ints{top, left, bottom, right}}};
  }
  Types Infer(TypeSpan inputs) const {
    const Shape& x = inputs[0].shape;
    return {{inputs[0].dtype, {x[0], top + x[1] + bottom, left + x[2] + right, x[3]}}};
  }

  void Reference(const Arrays& arrays) const {
    Fill(arrays, 0, arrays.output_types[0].shape[0] * arrays.output_types[0].shape[1]);
  }
  // Some rows of the result, which count through all the images.
  void Fill(const Arrays& arrays, int64_t begin, int64_t end) const {
    const Shape& x = arrays.input_types[0].shape;
    const Shape& y = arrays.output_types[0].shape;
    const int64_t unit = x[3] * SizeOf(arrays.input_types[0].dtype);
    const int64_t step = y[2] * unit;
    std::byte* const middle = arrays.outputs[0] + left * unit;
    for (int64_t at = begin, image = begin / y[1], row = begin % y[1]; at < end; ++at) {
      const int64_t source = image * x[1] + PaddingSource(mode, row - top, x[1]);
      std::memcpy(middle + at * step, arrays.inputs[0] + source * x[2] * unit, x[2] * unit);
      if (++row == y[1]) std::tie(image, row) = std::pair(image + 1, 0);
    }
    for (int64_t i = -left; i < right; ++i) {
      const int64_t column = i < 0 ? i : x[2] + i;
      const std::byte* const from = middle + PaddingSource(mode, column, x[2]) * unit;
      for (int64_t at = begin * step; at < end * step; at += step) {
        std::byte* const to = middle + at + column * unit;
        unit == 4 ? std::memcpy(to, from + at, 4) : std::memcpy(to, from + at, unit);  // One move.
      }
    }
  }
};

}  // namespace flatgrad::primitives
