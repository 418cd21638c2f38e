// Resizing, as ONNX states it.
#include <algorithm>
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/resample.h"
#include "ops/support/indexing.h"
#include "ops/support/resizing.h"

namespace flatgrad::ops {
namespace {

using primitives::Filter;
using primitives::Interpolation;
using primitives::Mapping;
using primitives::Resample;
using primitives::ResizedAxis;
using primitives::Rounding;

Exprs ResampleOp(const Call& call) { return Emit(Resample::From(call.attrs()), call.inputs()); }

Exprs ResampleBp(const Backward& b) {
  Resample resample = Resample::From(b.attrs());
  resample.transposed = !resample.transposed;
  return {Apply("resample_lines", {b.upstream()}, resample.Parameters())};
}

// Operand `index` unless it is left out or empty, else the attribute, else nothing.
std::vector<double> FloatsFrom(const Call& call, size_t index, absl::string_view name) {
  if (call[index] && call[index].size() > 0) return call[index].Read().ToDoubles();
  return call.Has(name) ? call.attr(name).AsFloats() : std::vector<double>();
}

std::vector<ResizedAxis> ByScales(Expr x, IntSpan axes, absl::Span<const double> scales) {
  Require(scales.size() == axes.size(), "there are ", scales.size(), " scales for ", axes.size(),
          " axes of ", ToString(x));
  std::vector<ResizedAxis> resized;
  for (size_t i = 0; i < axes.size(); ++i) {
    Require(scales[i] > 0, "a scale is ", scales[i], ", but must be positive");
    const auto from = static_cast<double>(x.dim(axes[i]));
    // Scales are stored as float32, where 0.7 is a little less, yet 10 elements should become 7.
    const double size = scales[i] == 1 ? from : std::floor(static_cast<float>(scales[i] * from));
    resized.push_back(
        Resized(x, axes[i], size, std::max(primitives::MeantScale(scales[i]) * from, size)));
  }
  return resized;
}

std::vector<ResizedAxis> BySizes(const Call& call, IntSpan axes, IntSpan sizes) {
  const Expr x = call[0];
  Require(sizes.size() == axes.size(), "there are ", sizes.size(), " sizes for ", axes.size(),
          " axes of ", ToString(x));
  const int policy =
      call.Choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  std::vector<ResizedAxis> resized;
  std::vector<double> scales;
  for (size_t i = 0; i < axes.size(); ++i) {
    const auto size = static_cast<double>(sizes[i]);
    resized.push_back(Resized(x, axes[i], size, size));
    if (resized[i].from > 0) scales.push_back(size / static_cast<double>(resized[i].from));
  }
  if (policy == 0 || scales.empty()) return resized;
  const double scale = policy == 1 ? std::ranges::min(scales) : std::ranges::max(scales);
  for (ResizedAxis& axis : resized) {
    const double width = scale * static_cast<double>(axis.from);
    axis = Resized(x, axis.axis, std::floor(width + 0.5), width);
  }
  return resized;
}

Expr Extrapolate(Expr y, const Interpolation& how, const ResizedAxis& axis, double value) {
  if (y.size() == 0) return y;
  Tensor outside = Tensor::Zeros({kBool, WithSize(Shape(y.rank(), 1), axis.axis, axis.to)});
  for (int64_t index = 0; index < axis.to; ++index) {
    outside.mutable_data<bool>()[index] = IsExtrapolated(how, axis, index);
  }
  return Where(Constant(y, std::move(outside)), value, y);
}

Interpolation InterpolationOf(const Call& call) {
  return {
      .filter = static_cast<Filter>(call.Choice("mode", {"nearest", "linear", "cubic"})),
      .mapping = static_cast<Mapping>(
          call.Choice("coordinate_transformation_mode",
                      {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                       "asymmetric", "tf_crop_and_resize", "tf_half_pixel_for_nn"})),
      .rounding = static_cast<Rounding>(call.Choice(
          "nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
      .cubic_a = call.Float("cubic_coeff_a"),
      .antialias = call.Bool("antialias"),
      .exclude_outside = call.Bool("exclude_outside"),
  };
}

Expr Resize(const Call& call) {
  const Expr x = call[0];
  const Interpolation how = InterpolationOf(call);
  const Ints listed = call.Has("axes") ? x.Axes(call.IntList("axes")) : Iota(x.rank());
  const std::vector<double> scales = FloatsFrom(call, 2, "scales");
  const Ints sizes = call.IntsFrom(3, "sizes").value_or(Ints{});
  Require(scales.empty() != sizes.empty(), "the op needs either scales or sizes, but has ",
          sizes.empty() ? "neither" : "both");
  std::vector<ResizedAxis> axes =
      sizes.empty() ? ByScales(x, listed, scales) : BySizes(call, listed, sizes);
  if (call.Bool("whole_sizes")) {
    for (ResizedAxis& axis : axes) axis.width = static_cast<double>(axis.to);
  }
  if (how.mapping != Mapping::kCropAndResize) return ResizeAxes(x, how, axes);

  const std::vector<double> roi = FloatsFrom(call, 1, "roi");
  Require(roi.size() == 2 * axes.size(), "roi must list ", axes.size(),
          " starts and then as many ends, but has ", roi.size(), " numbers");
  for (size_t i = 0; i < axes.size(); ++i) {
    axes[i].roi_start = roi[i];
    axes[i].roi_end = roi[axes.size() + i];
  }
  Expr y = ResizeAxes(x, how, axes);
  for (const ResizedAxis& axis : axes) {
    y = Extrapolate(y, how, axis, call.Float("extrapolation_value"));
  }
  return y;
}

Expr Upsample(const Call& call) {
  const Expr x = call[0];
  return ResizeAxes(x, {.filter = static_cast<Filter>(call.Choice("mode", {"nearest", "linear"}))},
                    ByScales(x, Iota(x.rank()), FloatsFrom(call, 1, "scales")));
}

}  // namespace

void AddResizeOps(OpRegistry& registry) {
  registry.Add({
      .name = "resample_lines",
      .doc = "Interpolates along each line; see primitives::Resample.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("flags", AttrType::kInts), RequiredAttr("sizes", AttrType::kInts),
                RequiredAttr("numbers", AttrType::kFloats),
                RequiredAttr("transposed", AttrType::kBool)},
      .internal = true,
      .expand = ResampleOp,
      .bp = ResampleBp,
      .samples = {"[1,1,2,1]{0,8} flags=[1,0,0,0] sizes=[2,4] numbers=[0,4,0,1] transposed=false "
                  "-> [1,1,4,1]{0,2,6,8}"},
  });
  registry.Add({
      .name = "resize",
      .doc = "Resizes the axes by scales or to sizes, with nearest, linear or cubic interpolation, "
             "as ONNX's Resize does. With whole_sizes, positions follow from the rounded sizes and "
             "not from the scales. Integers are rounded. Only x has a gradient.",
      .kind = OpKind::kResize,
      .inputs = {"x", Optional(Setting(Untyped("roi"))), Optional(Setting(Untyped("scales"))),
                 Optional(Index("sizes"))},
      .attrs = {{"mode", "nearest"},
                {"coordinate_transformation_mode", "half_pixel"},
                {"nearest_mode", "round_prefer_floor"},
                {"cubic_coeff_a", -0.75},
                {"antialias", false},
                {"exclude_outside", false},
                {"extrapolation_value", 0.0},
                {"keep_aspect_ratio_policy", "stretch"},
                {"whole_sizes", false},
                OptionalAttr("axes", AttrType::kInts),
                OptionalAttr("roi", AttrType::kFloats),
                OptionalAttr("scales", AttrType::kFloats),
                OptionalAttr("sizes", AttrType::kInts)},
      .dtypes = kAllTypes,
      .expand = Resize,
      .samples =
          {"[2]{1,2} _ _ int64[1]{5} -> [5]{1,1,1,2,2}",
           R"([2]{0,8} scales=[2] mode="linear" -> [4]{0,2,6,8} <- [2]{2,2})",
           R"([2]{0,6} sizes=[4] mode="linear" coordinate_transformation_mode="align_corners" )"
           "-> [4]{0,2,4,6}",
           R"([3]{0,3,6} scales=[1.5] mode="linear" whole_sizes=true )"
           R"(coordinate_transformation_mode="align_corners" -> [4]{0,2,4,6})",
           R"([4]{0,8,16,32} sizes=[2] mode="linear" antialias=true -> [2]{5,23})",
           R"([4]{0,32,32,0} sizes=[1] mode="cubic" -> [1]{38})",
           R"([3]{0,4,8} roi=[0.25,1.25] sizes=[3] mode="linear" extrapolation_value=9 )"
           R"(coordinate_transformation_mode="tf_crop_and_resize" -> [3]{2,6,9})",
           R"([2,4]{1,2,3,4,5,6,7,8} sizes=[2,2] keep_aspect_ratio_policy="not_larger" )"
           "-> [1,2]{1,3}",
           R"([2,5,3] sizes=[7,3] axes=[2,1] mode="cubic" antialias=true exclude_outside=true)",
           R"([6]{0,1,2,3,4,5} float32[0] float32[1]{0.33333334} nearest_mode="floor" )"
           R"(coordinate_transformation_mode="asymmetric" -> [2]{0,3})",
           R"([2]{0,8} scales=[1.25] mode="linear" -> [2]{0,8})", "[0,2] scales=[1,2]"},
      .rejects = {{"[2]", "neither"},
                  {"[2] scales=[-1]", "must be positive"},
                  {"[2] sizes=[99999999999]", "cannot resize"}},
  });
  registry.Add({
      .name = "upsample",
      .doc = "ONNX's Upsample, and Resize of opset 10: element i of the result lies at i / scale. "
             "The nearest element is the one before that, or after it where the axis shrinks.",
      .kind = OpKind::kResize,
      .inputs = {"x", Optional(Setting(Untyped("scales")))},
      .attrs = {{"mode", "nearest"}, OptionalAttr("scales", AttrType::kFloats)},
      .dtypes = kAllTypes,
      .expand = Upsample,
      .samples = {"[2]{1,2} scales=[3] -> [6]{1,1,1,2,2,2}",
                  "[4]{1,2,3,4} scales=[0.6] -> [2]{1,3}",
                  R"([2]{0,2} scales=[2] mode="linear" -> [4]{0,1,2,2})"},
  });
}

}  // namespace flatgrad::ops
