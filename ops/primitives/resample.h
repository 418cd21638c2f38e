// Where each element of a resized axis comes from, by ONNX's definition of Resize and with
// TensorFlow's further filters.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "ops/primitives/lines.h"

namespace flatgrad::primitives {

enum class Filter : uint8_t {
  kNearest,
  kLinear,
  kCubic,
  kArea,  // The mean of what an element covers. Of the mappings, it knows only kAlignCorners.
  kLanczos3,
  kLanczos5,
  kGaussian,  // From here on, they blur even an axis whose size stays.
  kMitchell,
};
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

// Both need sizes of at least 1. The second is for the other filters, and calls visit(source,
// weight) in ascending order.
int64_t NearestSource(const Interpolation& how, const ResizedAxis& axis, int64_t index);
void ForEachSource(const Interpolation& how, const ResizedAxis& axis, int64_t index,
                   absl::FunctionRef<void(int64_t, double)> visit);

// x -> each line of floats (lines.h) multiplied by the [to, from] matrix of those weights, or by
// its transpose
struct Resample {
  Interpolation how;
  ResizedAxis axis;
  bool transposed = false;

  static Resample From(const Attrs& parameters);

  const char* name() const { return "resample"; }
  Attrs Parameters() const;
  double Flops(TypeSpan inputs) const {
    return 32 * static_cast<double>(inputs[0].size() + axis.to);
  }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[0].dtype, WithSize(inputs[0].shape, 2, transposed ? axis.from : axis.to)}};
  }

  void Reference(const Arrays& arrays) const { Fill(arrays, 0, axis.to); }
  // Some rows of the matrix, which must be all if it is transposed.
  void Fill(const Arrays& arrays, int64_t begin, int64_t end) const;
};

}  // namespace flatgrad::primitives
