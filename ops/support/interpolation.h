// Where each element of a resized axis comes from, by ONNX's definition of Resize.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/primitives/lines.h"

namespace flatgrad::ops {

enum class Filter : uint8_t { kNearest, kLinear, kCubic };
enum class Rounding : uint8_t { kPreferFloor, kPreferCeil, kFloor, kCeil };
enum class Mapping : uint8_t {
  kHalfPixel,
  kHalfPixelSymmetric,
  kPytorchHalfPixel,
  kAlignCorners,
  kAsymmetric,
  kCropAndResize,
  kHalfPixelForNearest,
};

struct Interpolation {
  Filter filter = Filter::kNearest;
  Mapping mapping = Mapping::kAsymmetric;
  std::optional<Rounding> rounding;  // Without one: down, but up where the axis shrinks.
  double cubic_a = -0.75;
  bool antialias = false;
  bool exclude_outside = false;
};

struct ResizedAxis {
  int axis = 0;
  int64_t from = 0;  // The size before.
  int64_t to = 0;    // The size after.
  double width = 0;  // from * scale, of which `to` is the whole number.
  double roi_start = 0;
  double roi_end = 1;
};

// The simplest fraction that float32 cannot tell from `scale`, such as 1/3 for 0.33333334. Which
// side of a pixel's edge a position falls on would otherwise depend on how the scale was rounded.
double MeantScale(double scale);

// Whether element `index` of the result lies outside the input, and takes the extrapolation value.
bool IsExtrapolated(const Interpolation& how, const ResizedAxis& axis, int64_t index);

// The [to, from] matrix that resizes the axis, for sizes of at least 1. With Filter::kNearest each
// row has exactly one entry.
primitives::SparseMatrix InterpolationMatrix(const Interpolation& how, const ResizedAxis& axis);

primitives::SparseMatrix Transposed(const primitives::SparseMatrix& matrix, int64_t columns);

}  // namespace flatgrad::ops
