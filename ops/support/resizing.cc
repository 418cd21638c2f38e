#include "ops/support/resizing.h"

#include <algorithm>
#include <cmath>

#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

using primitives::Filter;
using primitives::Interpolation;
using primitives::Mapping;
using primitives::Resample;
using primitives::ResizedAxis;

// Bounds the positions of one axis, which may be worked out while planning.
constexpr int64_t kMaxResizedSize = int64_t{1} << 24;

Expr ResizeAxis(Expr x, const Interpolation& how, const ResizedAxis& axis) {
  if (how.filter != Filter::kNearest) {
    return Reshape(
        Apply("resample_lines", {AroundAxis(x, axis.axis)}, Resample{how, axis}.Parameters()),
        WithSize(x.shape(), axis.axis, axis.to));
  }
  Tensor sources = Tensor::Uninitialized({kInt64, {axis.to}});
  for (int64_t index = 0; index < axis.to; ++index) {
    sources.mutable_data<int64_t>()[index] = NearestSource(how, axis, index);
  }
  return Gather(x, Constant(x, std::move(sources)), axis.axis);
}

}  // namespace

ResizedAxis Resized(Expr x, int64_t axis, double size, double width) {
  const int64_t from = x.dim(axis);
  const double most = from == 0 ? 0 : static_cast<double>(std::max(from, kMaxResizedSize));
  if (std::isnan(size) || size < 0 || size > most) {
    Refuse("cannot resize axis ", axis, " of ", ToString(x), " to ", size,
           " elements. It can have from 0 to ", static_cast<int64_t>(most), ".");
  }
  return {static_cast<int>(axis), from, static_cast<int64_t>(size), width};
}

Expr ResizeAxes(Expr x, const Interpolation& how, std::vector<ResizedAxis> axes) {
  if (how.filter < Filter::kGaussian) {
    // PyTorch and ONNX Runtime both copy an image whose size stays, whatever the scales.
    const auto stays = [](const ResizedAxis& axis) { return axis.to == axis.from; };
    if (how.mapping != Mapping::kCropAndResize && std::ranges::all_of(axes, stays)) return x;
    std::erase_if(axes, [](const ResizedAxis& axis) {
      return axis.width == static_cast<double>(axis.from) && axis.roi_start == 0 &&
             axis.roi_end == 1;
    });
  }
  TensorType type = x.type();
  for (const ResizedAxis& axis : axes) type.shape[axis.axis] = axis.to;
  CheckShape(type.shape);
  if (type.size() == 0) return Full(x, type, 0);
  // Inner axes are the slowest to resize, so they take their turn when the data is smallest.
  std::ranges::sort(axes, {}, [](const ResizedAxis& axis) {
    return axis.to < axis.from ? axis.axis : 2 * kMaxRank - axis.axis;
  });
  const bool rounds = how.filter != Filter::kNearest && !IsFloat(x.dtype()) && !axes.empty();
  if (rounds) x = Cast(x, kFloat64);
  for (const ResizedAxis& axis : axes) x = ResizeAxis(x, how, axis);
  return rounds ? Cast(Apply("round", {x}), type.dtype) : x;
}

}  // namespace flatgrad::ops
