// TensorFlow's and libnd4j's ways to resize images, whose channels come last.
#include "ops/language/registry.h"
#include "ops/support/indexing.h"
#include "ops/support/resizing.h"
#include "ops/support/taps.h"

namespace flatgrad::ops {
namespace {

using primitives::Filter;
using primitives::Interpolation;
using primitives::Mapping;
using primitives::Rounding;

// In the order of the attribute `method`.
constexpr Filter kMethods[] = {Filter::kLinear,   Filter::kNearest,  Filter::kCubic,
                               Filter::kArea,     Filter::kGaussian, Filter::kLanczos3,
                               Filter::kLanczos5, Filter::kMitchell};

Ints NewSize(Expr size) {
  Require(size.size() == 2, "size must hold the new height and width, but is ", ToString(size));
  return size.ReadInts();
}

Expr AsFloats(Expr x) { return IsFloat(x.dtype()) ? x : Cast(x, kFloat32); }

Expr ResizeImages(const Call& call, const Interpolation& how) {
  const Expr x = call[0];
  Require(x.rank() == 3 || x.rank() == 4,
          "x must be [batch, height, width, channels], or that without the batch, but is ",
          ToString(x));
  std::vector<primitives::ResizedAxis> axes;
  for (const int64_t size : NewSize(call[1])) {
    const auto wanted = static_cast<double>(size);
    axes.push_back(Resized(x, x.rank() - 3 + std::ssize(axes), wanted, wanted));
  }
  return ResizeAxes(how.filter == Filter::kNearest ? x : AsFloats(x), how, std::move(axes));
}

Interpolation ByFlags(Filter filter, bool align_corners, bool half_pixel) {
  Require(!align_corners || !half_pixel,
          "corners and the centres of pixels cannot both be aligned. Set one flag only.");
  return {.filter = filter,
          .mapping = align_corners ? Mapping::kAlignCorners
                     : half_pixel  ? Mapping::kHalfPixel
                                   : Mapping::kAsymmetric,
          .rounding = align_corners || half_pixel ? Rounding::kPreferCeil : Rounding::kFloor,
          .cubic_a = half_pixel ? -0.5 : -0.75,
          .exclude_outside = half_pixel && filter != Filter::kLinear};
}

// The second flag, whose name varies, is the op's second attribute.
template <Filter kFilter>
Expr ResizeWith(const Call& call) {
  const auto& attrs = call.op().attrs;
  return ResizeImages(call, ByFlags(kFilter, call.Bool("align_corners"),
                                    attrs.size() > 1 && call.Bool(attrs[1].name)));
}

Expr ResizeByMethod(const Call& call) {
  const int method = call.Choice("method", {"bilinear", "nearest", "bicubic", "area"});
  return ResizeImages(call, ByFlags(kMethods[method], call.Bool("align_corners"), false));
}

Expr ImageResize(const Call& call) {
  const int method = call.Choice("method", {"bilinear", "nearest", "bicubic", "area", "gaussian",
                                            "lanczos3", "lanczos5", "mitchellcubic"});
  Interpolation how = ByFlags(kMethods[method], false, true);
  how.antialias = call.Bool("antialias");
  how.exclude_outside = true;
  return ResizeImages(call, how);
}

Expr CropAndResize(const Call& call) {
  const Expr images = call[0];
  Require(images.rank() == 4 && images.dim(1) > 0 && images.dim(2) > 0,
          "images must be [batch, height, width, channels] and have pixels, but are ",
          ToString(images));
  const int64_t count = call[2].size();
  Require(call[2].rank() == 1 && call[1].shape() == Shape{count, 4}, "boxes ", ToString(call[1]),
          " and box_indexes ", ToString(call[2]), " must be [count, 4] and [count].");
  const Ints size = NewSize(call[3]);
  const Shape shape = {count, size[0], size[1], images.dim(3)};
  CheckShape(shape);
  if (ElementCount(shape) == 0) return Full(images, {images.dtype(), shape}, 0);
  const bool nearest = call.Choice("method", {"bilinear", "nearest"}) == 1;

  Taps taps[2];  // Of [boxes, rows, 1] and of [boxes, 1, columns].
  Expr inside[2];
  for (const int axis : {0, 1}) {
    const auto last = static_cast<double>(images.dim(1 + axis) - 1);
    const auto edge = [&](int column) { return ExpandDims(Slice(call[1], 1, column, 1), 2); };
    const Expr steps = ArangeAlong(images, size[axis], 1 + axis, 3, images.dtype());
    const Expr share = size[axis] > 1 ? steps / static_cast<double>(size[axis] - 1) : steps + 0.5;
    // Rounding must not carry the last sample past its edge, which may be that of the image.
    const Expr place = (edge(axis) + share * (edge(axis + 2) - edge(axis))) * last;
    const Expr at = Where(Equal(share, 1), edge(axis + 2) * last, place);
    inside[axis] = And(at >= 0, at <= last);
    const Expr seen = ExpandDims(Where(inside[axis], at, 0), -1);
    // On the last pixel, both taps read it.
    const Expr pixels =
        nearest ? Floor(seen + 0.5) : Minimum(Floor(seen) + Arange(seen, 2, seen.dtype()), last);
    const Expr beyond = seen - Floor(seen);
    taps[axis] = {Cast(pixels, kInt64),
                  nearest ? Full(seen, seen.type(), 1) : Concat({1 - beyond, beyond}, -1)};
  }
  const Taps both = Crossed(taps[0], taps[1], images.dim(2));
  const Expr owners = Reshape(CheckedUpTo(call[2], images.dim(0) - 1, "box index"), {-1, 1, 1, 1});
  const Expr indices = both.indices + owners * static_cast<double>(images.dim(1) * images.dim(2));
  const Shape flat = {1, -1, indices.dim(-1)};
  const Expr crops = Blend(Reshape(images, {1, -1, images.dim(3)}),
                           {Reshape(indices, flat), Reshape(both.weights, flat)});
  return Where(ExpandDims(And(inside[0], inside[1]), -1), Reshape(crops, shape),
               call.Float("extrapolation_val"));
}

Op Resizing(Op op) {
  op.kind = OpKind::kResize;
  op.inputs = {"x", Index("size")};
  op.dtypes = kAllTypes;
  return op;
}

}  // namespace

void AddImageResizesOps(OpRegistry& registry) {
  registry.Add(Resizing({
      .name = "resize_bilinear",
      .doc = "Images [batch, height, width, channels], or one without the batch, at a new height "
             "and width. Pixel i reads place i * old / new, or with align_corners i * (old - 1) / "
             "(new - 1), or with half_pixel_center (i + 0.5) * old / new - 0.5. Integers become "
             "float32.",
      .attrs = {{"align_corners", false}, {"half_pixel_center", false}},
      .expand = ResizeWith<Filter::kLinear>,
      .samples = {"float32[1,2,1]{0,8} int32[2]{1,4} -> float32[1,4,1]{0,4,8,8}",
                  "uint8[1,2,1]{0,6} int32[2]{1,4} align_corners=true -> float32[1,4,1]{0,2,4,6}",
                  "[2,3,4,2] int32[2]{5,3} half_pixel_center=true"},
      .rejects = {{"[2,2] int32[2]{1,1}", "[batch, height"},
                  {"[1,2,1] int32[2]{1,1} align_corners=true half_pixel_center=true", "one flag"}},
  }));
  registry.Add(Resizing({
      .name = "resize_nearest_neighbor",
      .doc = "The pixel at the places of resize_bilinear, which are rounded down, or with either "
             "flag to the nearest, halves up. The dtype stays.",
      .attrs = {{"align_corners", false}, {"half_pixel_center", false}},
      .expand = ResizeWith<Filter::kNearest>,
      .samples = {"[1,3,1]{1,2,3} int32[2]{1,2} -> [1,2,1]{1,2}",
                  "[1,4,1]{1,2,3,4} int32[2]{1,2} half_pixel_center=true -> [1,2,1]{2,4}",
                  "[1,2,1]{1,2} int32[2]{1,3} align_corners=true -> [1,3,1]{1,2,2}"},
  }));
  registry.Add(Resizing({
      .name = "resize_bicubic",
      .doc = "resize_bilinear with Keys' cubic for a = -0.75, and the edge pixels repeated. With "
             "half_pixel_align, a is -0.5, and the taps inside the image are scaled to sum to 1.",
      .attrs = {{"align_corners", false}, {"half_pixel_align", false}},
      .expand = ResizeWith<Filter::kCubic>,
      .samples = {"float32[1,2,1]{0,32} int32[2]{1,4} -> float32[1,4,1]{0,16,32,35}",
                  "float32[1,4,1]{0,32,32,0} int32[2]{1,1} half_pixel_align=true "
                  "-> float32[1,1,1]{36}",
                  "[1,3,4,2] int32[2]{5,3} align_corners=true"},
  }));
  registry.Add(Resizing({
      .name = "resize_area",
      .doc = "The mean over each new pixel's rectangle, in which an old pixel counts by the part "
             "that is covered. The rectangles begin at the places of resize_bilinear.",
      .attrs = {{"align_corners", false}},
      .expand = ResizeWith<Filter::kArea>,
      .samples = {"float32[1,3,1]{3,6,9} int32[2]{1,2} -> float32[1,2,1]{4,8}",
                  "float32[1,3,1]{2,6,9} int32[2]{1,2} align_corners=true -> float32[1,2,1]{4,9}",
                  "[1,5,3,2] int32[2]{2,4}"},
  }));
  registry.Add(Resizing({
      .name = "resize_images",
      .doc = "One of the four resize_ ops, as the method is bilinear, nearest, bicubic or area.",
      .attrs = {{"method", "bilinear"}, {"align_corners", false}},
      .expand = ResizeByMethod,
      .samples = {R"([1,3,1]{1,2,3} int32[2]{1,2} method="nearest" -> [1,2,1]{1,2})",
                  R"(float32[1,3,1]{3,6,9} int32[2]{1,2} method="area" -> float32[1,2,1]{4,8})"},
  }));
  registry.Add(Resizing({
      .name = "image_resize",
      .doc = "TensorFlow 2's resize, with half-pixel centres. The method is bilinear, nearest, "
             "bicubic, area, gaussian, lanczos3, lanczos5 or mitchellcubic. antialias widens the "
             "filter where the image shrinks. The taps inside the image are scaled to sum to 1.",
      .attrs = {{"method", "bilinear"}, {"antialias", false}},
      .expand = ImageResize,
      .samples =
          {"float32[1,4,1]{0,7,14,28} int32[2]{1,2} antialias=true -> float32[1,2,1]{5,19}",
           R"(float32[1,2,1]{0,17} int32[2]{1,2} method="mitchellcubic" -> float32[1,2,1]{1,16})",
           R"(float32[1,2,1]{0,1} int32[2]{1,2} method="gaussian" )"
           "-> float32[1,2,1]{0.1192029,0.8807971}",
           R"(float32[1,4,1]{0,1,1,0} int32[2]{1,1} method="lanczos3" )"
           "-> float32[1,1,1]{1.2857143}",
           R"([1,5,3,2] int32[2]{2,4} method="lanczos5" antialias=true)"},
  }));
  registry.Add({
      .name = "crop_and_resize",
      .doc = "Samples each box (top, left, bottom, right) of its image evenly from edge to edge, "
             "by the method bilinear or nearest. 0 and 1 are the centres of the first and last "
             "pixels, and a sample outside them gives extrapolation_val.",
      .inputs = {"images", "boxes", Index("box_indexes"), Index("size")},
      .attrs = {{"method", "bilinear"}, {"extrapolation_val", 0.0}},
      .expand = CropAndResize,
      .samples = {"[1,1,3,1]{0,4,16} [1,4]{0,0.25,0,1.25} int32[1]{0} int32[2]{1,3} "
                  "extrapolation_val=-1 -> [1,1,3,1]{2,10,-1}",
                  R"([2,1,2,1]{1,2,3,4} [1,4]{0,1,0,0} int32[1]{1} int32[2]{1,3} method="nearest" )"
                  "kink -> [1,1,3,1]{4,4,3}",
                  "[2,4,5,2] [3,4]~0..1 int32[3]~0..1 int32[2]{2,3}"},
      .rejects = {{"[1,2,2,1] [1,4] int32[1]{1} int32[2]{1,1}", "box index 1"}},
  });
}

}  // namespace flatgrad::ops
