// TensorFlow's ops on the patches and the boxes of images, whose channels come last.
#include <algorithm>
#include <cmath>

#include "ops/language/registry.h"
#include "ops/support/indexing.h"
#include "ops/support/settings.h"

namespace flatgrad::ops {
namespace {

void RequireImages(Expr x) {
  Require(x.rank() == 4, "the images must be [batch, height, width, channels], but are ",
          ToString(x));
}

Expr ExtractPatches(const Call& call) {
  RequireImages(call[0]);
  const auto pair = [&](const char* stem) {
    return Ints{call.Int(absl::StrCat(stem, "_rows")), call.Int(absl::StrCat(stem, "_cols"))};
  };
  const Expr taps = Apply("im2col", {MoveAxis(call[0], 3, 1)},
                          {{"kernel_shape", pair("ksize")},
                           {"strides", pair("kstride")},
                           {"dilations", pair("krate")},
                           {"auto_pad", call.Bool("is_same") ? "SAME_UPPER" : "VALID"}});
  return Reshape(Transpose(taps, {0, 4, 5, 2, 3, 1}),
                 {taps.dim(0), taps.dim(4), taps.dim(5), SizeOfAxes(taps, 1, 4)});
}

// `other` is the first operand's second size.
int64_t MostKept(const Call& call, int64_t other) {
  const int64_t count = call[1].size();
  Require(call[1].rank() == 1 && call[0].shape() == Shape{count, other}, call.op().inputs[0].name,
          " ", ToString(call[0]), " must have ", other, " numbers for each of the scores ",
          ToString(call[1]));
  return std::clamp<int64_t>(call[2] ? call[2].ReadInt() : call.Int("max_output_size"), 0, count);
}

Expr SuppressBoxes(const Call& call) {
  const int64_t most = MostKept(call, 4);
  const Expr kept =
      Apply("non_max_suppression",
            {WithRank(call[0], 3), WithRank(call[1], 3), IntConstant(call[0], most),
             NumberFrom(call, 3, "overlay_threshold"), NumberFrom(call, 4, "score_threshold")});
  return Cast(Squeeze(Slice(kept, 1, 2, 1), 1), kInt32);
}

// Each step keeps the first box that is left, in the order of the scores.
Expr SuppressOverlaps(const Call& call) {
  const int64_t count = call[1].size();
  const int64_t most = MostKept(call, count);
  if (most == 0) return Full(call[0], {kInt32, {0}}, 0);
  const Expr order = Reshape(RankLines(LineByLine(call[1], 0), count, /*largest=*/true), {count});
  const Expr allows =
      Not(Gather(Gather(call[0], order, 0), order, 1) > NumberFrom(call, 3, "overlay_threshold"));
  const Expr place = Arange(order, count);
  // Row i tells which boxes may follow box i.
  const Expr spares = And(SwapAxes(allows, 0, 1), NotEqual(place, ExpandDims(place, 1)));
  Expr left = Gather(call[1], order, 0) > NumberFrom(call, 4, "score_threshold");
  Expr kept = Full(left, left.type(), 0);
  for (int64_t step = 0; step < most; ++step) {
    const Expr first = Apply("argmax", {left});
    kept = Or(kept, And(left, Equal(place, first)));
    left = And(left, Gather(spares, first, 0));
  }
  return Cast(Apply("compress", {order, kept}), kInt32);
}

Expr DrawBoxes(Expr images, Expr boxes, Expr colors) {
  RequireImages(images);
  Require(boxes.rank() == 3 && boxes.dim(0) == images.dim(0) && boxes.dim(2) == 4, "boxes are ",
          ToString(boxes), ", but must be [batch, count, 4]");
  Require(colors.rank() == 2 && colors.dim(0) > 0 && colors.dim(1) >= images.dim(3), "colors are ",
          ToString(colors), ", but must be at least one row of ", images.dim(3), " channels");
  if (images.size() == 0 || boxes.size() == 0) return images;
  Expr within[2];  // These are [batch, count, height, width], or broadcast to that.
  Expr on_edge[2];
  for (const int axis : {0, 1}) {
    const int64_t size = images.dim(1 + axis);
    const auto edge = [&](int column) {
      const Expr share = ExpandDims(Slice(boxes, 2, column, 1), 3);
      return Apply("trunc", {share * static_cast<double>(size - 1)});
    };
    const Expr pixel = ArangeAlong(images, size, 2 + axis, 4, images.dtype());
    within[axis] = And(pixel >= edge(axis), pixel <= edge(axis + 2));
    on_edge[axis] = Or(Equal(pixel, edge(axis)), Equal(pixel, edge(axis + 2)));
  }
  const Expr drawn = And(And(within[0], within[1]), Or(on_edge[0], on_edge[1]));
  const Expr last = Max(Where(drawn, ArangeAlong(images, boxes.dim(1), 1, 4, kInt32), -1), {1});
  const Expr color = Apply("floormod", {last, Scalar(last, static_cast<double>(colors.dim(0)))});
  return Where(ExpandDims(last < 0, 3), images,
               Gather(Slice(colors, 1, 0, images.dim(3)), color, 0));
}

Op Suppressing(Op op) {
  op.inputs.insert(op.inputs.end(), {Setting("scores"), Optional(Index("max_output_size")),
                                     Optional(Setting(Untyped("overlay_threshold"))),
                                     Optional(Setting(Untyped("score_threshold")))});
  op.attrs = {OptionalAttr("max_output_size", AttrType::kInt),
              {"overlay_threshold", 0.5},
              {"score_threshold", -HUGE_VAL}};
  op.no_gradient = true;
  return op;
}

}  // namespace

void AddDetectionsOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "extract_image_patches",
      .doc = "Each window of images [batch, height, width, channels], flattened into the channels "
             "by row, column and channel. is_same pads with zeros, the odd one at the end.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("ksize_rows", AttrType::kInt),
                RequiredAttr("ksize_cols", AttrType::kInt),
                {"kstride_rows", 1},
                {"kstride_cols", 1},
                {"krate_rows", 1},
                {"krate_cols", 1},
                {"is_same", false}},
      .expand = ExtractPatches,
      .samples = {"[1,1,2,2]{1,2,3,4} ksize_rows=1 ksize_cols=2 is_same=true "
                  "-> [1,1,2,4]{1,2,3,4,3,4,0,0}",
                  "[2,5,4,2] ksize_rows=2 ksize_cols=2 kstride_rows=2 krate_cols=2"},
  }));
  registry.Add(Suppressing({
      .name = "non_max_suppression_v3",
      .doc = "non_max_suppression for boxes [count, 4] of one image and class. It gives the int32 "
             "positions of those that are kept, best first.",
      .inputs = {Setting("boxes")},
      .expand = SuppressBoxes,
      .samples = {"[3,4]{0,0,4,4,0,0,4,3,5,5,6,6} [3]{2,3,1} max_output_size=3 -> int32[2]{1,2}"},
      .rejects = {{"[3,4] [2] max_output_size=1", "4 numbers"}},
  }));
  registry.Add(Suppressing({
      .name = "non_max_suppression_overlaps",
      .doc = "non_max_suppression_v3 by a matrix, whose row i tells how much box i overlaps each.",
      .inputs = {Setting("overlaps")},
      .expand = SuppressOverlaps,
      .samples = {"[3,3]{1,0.75,0,0,1,0,0,0.25,1} [3]{2,3,1} int32[]{3} -> int32[2]{1,2}",
                  "[2,2]{0,0,0,0} [2]{2,3} int32[]{2} score_threshold=2 -> int32[1]{1}"},
  }));
  registry.Add({
      .name = "draw_bounding_boxes",
      .doc =
          "Draws the outlines of boxes [batch, count, 4], given as in crop_and_resize, one after "
          "another and in the rows of colors by turns.",
      .inputs = {"images", Setting("boxes"), Setting("colors")},
      .expand = DrawBoxes,
      .samples = {"[1,3,3,1]{0,0,0,0,5,0,0,0,6} [1,2,4]{-1,0.25,1.25,1.25,0.25,1.25,0.25,1.25} "
                  "[2,1]{1,2} -> [1,3,3,1]{1,0,2,1,5,1,1,1,1}"},
  });
}

}  // namespace flatgrad::ops
