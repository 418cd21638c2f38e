// Ops on the patches that a sliding window sees: putting them back, and bending them.
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/fold.h"
#include "ops/support/indexing.h"
#include "ops/support/taps.h"
#include "ops/support/windows.h"

namespace flatgrad::ops {
namespace {

// For each tap and each place of the window, [taps, places], the pixel's position along one of the
// axes in use. In the padding it is outside the image.
Expr PixelsAlong(Expr beside, const Window& window, int rank, int axis) {
  const absl::Span<const WindowAxis> axes = AxesInUse(window, rank);
  Shape shape(2 * axes.size());
  for (int i = 0; i < rank; ++i) {
    shape[i] = axes[i].kernel;
    shape[rank + i] = axes[i].output;
  }
  const WindowAxis& along = axes[axis];
  const Expr pixels =
      ArangeAlong(beside, along.kernel, axis, 2 * rank) * static_cast<double>(along.dilation) +
      ArangeAlong(beside, along.output, rank + axis, 2 * rank) * static_cast<double>(along.stride) -
      static_cast<double>(along.pad);
  return Reshape(BroadcastTo(pixels, shape), {window.taps(), window.outputs()});
}

Expr Col2Im(const Call& call) {
  const Expr x = call[0];
  Shape shape = RequiredInts(call, 1, "image_shape");
  const Ints block = RequiredInts(call, 2, "block_shape");
  Require(block.size() == shape.size(), "image_shape ", ToString(shape), " and block_shape ",
          ToString(block), " must have one length.");
  shape.insert(shape.begin(), {1, 1});
  const Window window = SlideWindow(call, Full(x, {x.dtype(), shape}, 0), block, false).window;
  Require(x.rank() == 3 && x.dim(1) % window.taps() == 0 && x.dim(2) == window.outputs(), "x is ",
          ToString(x), ", but must be [batch, channels * ", window.taps(), ", ", window.outputs(),
          "] for these blocks.");
  shape[0] = x.dim(0);
  shape[1] = x.dim(1) / window.taps();
  const Expr taps = Reshape(Widened(x), {shape[0] * shape[1], window.taps(), window.outputs()});
  return Cast(Reshape(Emit(primitives::Fold{window}, {taps})[0], shape), x.dtype());
}

Exprs Col2ImBp(const Backward& b) {
  Attrs attrs = {{"kernel_shape", RequiredInts(b, 2, "block_shape")}};
  for (const AttrSpec& spec : WithWindowAttrs({})) {
    if (b.Has(spec.name)) attrs.Set(spec.name, b.attr(spec.name));
  }
  return {Reshape(Apply("im2col", {b.upstream()}, attrs), b[0].shape())};
}

// [batch, channels, taps, places]: what each tap sees, once it is moved and masked.
Expr DeformedPatches(const Call& call, const Window& window, const Shape& result) {
  const Expr x = call[0];
  const Expr mask = call[4];
  const int rank = SpatialRank(x);
  const int64_t groups = call.Int("offset_group");
  Require(groups > 0 && x.dim(1) > 0 && x.dim(1) % groups == 0, "the channels of x: ", ToString(x),
          " do not divide into ", groups, " offset groups.");
  CheckShape({groups, window.taps(), window.outputs()});
  const Shape masks = WithSize(result, 1, groups * window.taps());
  const Shape offsets = WithSize(result, 1, masks[1] * rank);
  Require(call[2].shape() == offsets, "offset is ", ToString(call[2]), ", but must be ",
          ToString(offsets), ".");
  if (mask && mask.shape() != masks) {
    Refuse("mask is ", ToString(mask), ", but must be ", ToString(masks), ".");
  }
  const int64_t images = x.dim(0) * groups;
  const int64_t count = window.taps() * window.outputs();
  const Expr moves = Reshape(call[2], {images, window.taps(), rank, window.outputs()});
  Taps taps;
  for (int axis = 0; axis < rank; ++axis) {
    const Expr at = Squeeze(Slice(moves, 2, axis, 1), 2) + PixelsAlong(x, window, rank, axis);
    const Taps along = LinearTaps(Reshape(at, {images, count}), x.dim(2 + axis));
    taps = axis == 0 ? along : Crossed(taps, along, x.dim(2 + axis));
  }
  if (mask) taps.weights = taps.weights * Reshape(mask, {images, count, 1});
  const Expr pixels = ChannelsLast(Reshape(x, {images, x.dim(1) / groups, window.inputs()}));
  return Reshape(ChannelsFirst(Blend(pixels, taps)),
                 {x.dim(0), x.dim(1), window.taps(), window.outputs()});
}

Expr DeformConv(const Call& call) {
  const Expr x = call[0];
  const Expr w = call[1];
  const int rank = SpatialRank(x);
  const int64_t groups = call.Int("group");
  Require(w.rank() == x.rank() && groups > 0 && w.dim(0) % groups == 0 && x.dim(1) % groups == 0 &&
              x.dim(1) / groups == w.dim(1),
          "w is ", ToString(w),
          ", but must be [filters, channels / group, kernel...] for x: ", ToString(x), " in ",
          groups, " groups.");
  Require(!call.Has("kernel_shape") || call.IntList("kernel_shape") == SpatialShape(w),
          "kernel_shape is not that of w: ", ToString(w), ".");
  const Window window = SlideWindow(call, x, SpatialShape(w), false).window;
  Shape shape = {x.dim(0), w.dim(0)};
  for (const WindowAxis& axis : AxesInUse(window, rank)) shape.push_back(axis.output);
  const Expr patches = DeformedPatches(call, window, shape);
  const int64_t depth = w.dim(1) * window.taps();
  const Expr y = Reshape(MatMul(Reshape(w, {groups, w.dim(0) / groups, depth}),
                                Reshape(patches, {x.dim(0), groups, depth, window.outputs()})),
                         shape);
  if (!call[3]) return y;
  Require(call[3].shape() == Shape{w.dim(0)}, "the bias is ", ToString(call[3]), ", but there are ",
          w.dim(0), " filters.");
  return y + Reshape(call[3], WithSize(Shape(rank + 1, 1), 0, w.dim(0)));
}

}  // namespace

void AddPatchesOps(OpRegistry& registry) {
  registry.Add({
      .name = "col2im",
      .doc = "Adds the blocks x [batch, channels * block's size, places] up into images, where "
             "the blocks slide as the filters of conv do. It is PyTorch's fold.",
      .inputs = {"x", Optional(Index("image_shape")), Optional(Index("block_shape"))},
      .attrs = WithWindowAttrs({OptionalAttr("image_shape", AttrType::kInts),
                                OptionalAttr("block_shape", AttrType::kInts)}),
      .dtypes = kNumbers,
      .expand = Col2Im,
      .bp = Col2ImBp,
      .samples = {"[1,2,2]{1,2,3,4} int64[1]{3} int64[1]{2} -> [1,1,3]{1,5,4}",
                  "[1,2,2]{1,2,3,4} image_shape=[1,2] block_shape=[1,2] pads=[0,1,0,0] "
                  "-> [1,1,1,2]{5,4} <- [1,2,2]{0,1,1,1}",
                  "[2,8,6] image_shape=[4,5] block_shape=[2,2] strides=[2,1] dilations=[1,2]"},
      .rejects = {{"[1,2,3] image_shape=[3] block_shape=[2]", "channels * 2, 2]"}},
  });
  registry.Add({
      .name = "deform_conv",
      .doc = "conv, with each tap moved by an offset [batch, offset_group * taps * spatial axes, "
             "places...], read by linear interpolation, and scaled by a mask [batch, offset_group "
             "* taps, places...].",
      .inputs = {"x", Weight("w", Port::kFilters), "offset", Optional(Weight("bias")),
                 Optional("mask")},
      .attrs = WithWindowAttrs(
          {{"group", 1}, {"offset_group", 1}, OptionalAttr("kernel_shape", AttrType::kInts)}),
      .expand = DeformConv,
      .samples = {"[1,1,2]{2,6} [1,1,2]{1,3} [1,2,1]{0.25,0.5} [1]{7} [1,2,1]{2,1} -> [1,1,1]{22}",
                  "[2,4,3,3] [2,2,2,2] [2,16,2,1] _ [2,8,2,1] group=2 offset_group=2 "
                  "strides=[2,2] pads=[1,0,0,0]"},
      .rejects = {{"[1,1,2] [1,1,2] [1,1,1]", "must be [1,2,1]"}},
  });
}

}  // namespace flatgrad::ops
