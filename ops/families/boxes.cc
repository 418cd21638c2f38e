// The ops of object detection: pooling inside boxes, and choosing among boxes that overlap.
#include <algorithm>
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/patch_winners.h"
#include "ops/primitives/suppress.h"
#include "ops/support/indexing.h"
#include "ops/support/taps.h"
#include "ops/support/windows.h"

namespace flatgrad::ops {
namespace {

// Along one axis of a bin. A box needs that many only if it is thousands of pixels long.
constexpr int64_t kMaxBinSamples = 1024;

// The samples of each box's bins along one axis. Boxes differ in their number, so some are spare.
struct BinSamples {
  Taps taps;    // [boxes, bins, 2 * samples].
  Expr in_use;  // [boxes, 1, 2 * samples].
  Expr count;   // [boxes, 1, 1].
};

// `axis` is 0 for the height and 1 for the width.
BinSamples SamplesAlong(const Call& call, int axis, int64_t bins) {
  const int64_t boxes = call[1].dim(0);
  const int64_t size = call[0].dim(2 + axis);
  const bool centred =
      call.Choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0;
  const auto edge = [&](int column) {
    return Reshape(Slice(call[1], 1, column, 1), {boxes, 1, 1}) * call.Float("spatial_scale") -
           (centred ? 0.5 : 0);
  };
  const Expr start = edge(1 - axis);
  const Expr length = edge(3 - axis) - start;
  const Expr bin = (centred ? length : Maximum(length, 1)) / static_cast<double>(bins);
  const auto ratio = static_cast<double>(call.Int("sampling_ratio"));
  const Expr count = ratio > 0 ? Full(bin, bin.type(), ratio) : Relu(Apply("ceil", {bin}));
  const double most = ratio > 0 ? ratio : std::max(Max(count, {0, 1, 2}).ReadFloat(), 1.0);
  Require(most <= kMaxBinSamples, "a bin would have ", most,
          " samples along an axis, but the limit is ", kMaxBinSamples,
          ". Check the boxes and spatial_scale.");
  const auto samples = static_cast<int64_t>(most);
  const Expr sample = Arange(bin, samples, bin.dtype());
  const Expr at = start + ArangeAlong(bin, bins, 1, 3, bin.dtype()) * bin +
                  (sample + 0.5) * bin / Maximum(count, 1);
  // Up to one pixel outside the image, a sample reads the border.
  const auto last = static_cast<double>(size - 1);
  const Expr seen = And(sample < count, And(at >= -1, at <= last + 1));
  const Taps taps = LinearTaps(Where(seen, Minimum(Relu(at), last), -2), size);
  const Shape shape = {boxes, bins, 2 * samples};
  return {{Reshape(taps.indices, shape), Reshape(taps.weights, shape)},
          Arange(bin, 2 * samples, bin.dtype()) < 2 * count,
          count};
}

Expr RoiAlign(const Call& call) {
  const Expr x = call[0];
  Require(x.rank() == 4, "x must be [batch, channels, height, width], but is ", ToString(x));
  Require(call[2].rank() == 1 && call[1].shape() == Shape{call[2].size(), 4}, "boxes ",
          ToString(call[1]), " and batch_indices ", ToString(call[2]),
          " must be [count, 4] and [count].");
  const int64_t boxes = call[2].size();
  const int64_t height = call.Int("output_height");
  const int64_t width = call.Int("output_width");
  Require(height > 0 && width > 0, "output_height and output_width must be positive.");
  const bool averages = call.Choice("mode", {"avg", "max"}) == 0;
  if (boxes == 0 || x.dim(1) == 0) return Full(x, {x.dtype(), {boxes, x.dim(1), height, width}}, 0);

  const BinSamples rows = SamplesAlong(call, 0, height);
  const BinSamples columns = SamplesAlong(call, 1, width);
  const auto along = [](const Taps& taps, int other) {
    return Taps{ExpandDims(taps.indices, other), ExpandDims(taps.weights, other)};
  };
  const Taps image = {Reshape(CheckedUpTo(call[2], x.dim(0) - 1, "batch index"), {boxes, 1, 1, 1}),
                      Full(x, {x.dtype(), {1}}, 1)};
  const Taps taps =
      Crossed(Crossed(image, along(rows.taps, 2), x.dim(2)), along(columns.taps, 1), x.dim(3));
  const int64_t each = taps.indices.dim(-1);
  const Shape flat = {1, -1, averages ? each : 1};
  const Expr blended = Blend(Reshape(ChannelsLast(x), {1, -1, x.dim(1)}),
                             {Reshape(taps.indices, flat), Reshape(taps.weights, flat)});
  const Expr count = ExpandDims(rows.count * columns.count, -1);
  if (averages) {
    return ChannelsFirst(Reshape(blended, {boxes, height, width, x.dim(1)}) / Maximum(count, 1));
  }
  const Expr in_use =
      Reshape(And(SwapAxes(rows.in_use, 1, 2), columns.in_use), {boxes, 1, 1, each, 1});
  const Expr terms = Reshape(blended, {boxes, height, width, each, x.dim(1)});
  return ChannelsFirst(Where(count > 0, Max(Where(in_use, terms, -HUGE_VAL), {3}), 0));
}

// The pixels of each box's bins along one axis, all [boxes, bins, 1]. An empty bin has one all the
// same. `axis` is 0 for the height and 1 for the width.
struct BinPixels {
  Expr start;
  Expr count;
  Expr is_empty;
};

BinPixels PixelsAlong(const Call& call, int axis, int64_t bins) {
  const auto size = static_cast<double>(call[0].dim(2 + axis));
  const auto edge = [&](int column) {
    const Expr at = ExpandDims(Slice(Cast(StopGradient(call[1]), kFloat32), 1, column, 1), 2) *
                    call.Float("spatial_scale");
    return Sign(at) * Floor(Abs(at) + 0.5);
  };
  const Expr first = edge(2 - axis);
  const Expr bin = Maximum(edge(4 - axis) - first + 1, 1) / static_cast<double>(bins);
  const Expr index = ArangeAlong(bin, bins, 1, 3, kFloat32);
  const auto inside = [&](Expr offset) {
    return Cast(Minimum(Relu(first + offset), size), kInt64);
  };
  const Expr start = inside(Floor(index * bin));
  const Expr end = inside(Apply("ceil", {(index + 1) * bin}));
  return {Minimum(start, size - 1), Maximum(end - start, 1), end <= start};
}

Expr MaxRoiPool(const Call& call) {
  const Expr x = call[0];
  const Ints bins = call.IntList("pooled_shape");
  Require(x.rank() == 4 && call[1].rank() == 2 && call[1].dim(1) == 5, "x ", ToString(x),
          " and boxes ", ToString(call[1]),
          " must be [batch, channels, height, width] and [count, 5].");
  Require(bins.size() == 2 && bins[0] > 0 && bins[1] > 0,
          "pooled_shape must be two positive sizes.");
  const int64_t boxes = call[1].dim(0);
  if (boxes == 0 || x.size() == 0)
    return Full(x, {x.dtype(), {boxes, x.dim(1), bins[0], bins[1]}}, 0);
  const BinPixels rows = PixelsAlong(call, 0, bins[0]);
  const BinPixels columns = PixelsAlong(call, 1, bins[1]);
  const Expr image =
      CheckedUpTo(Cast(Slice(call[1], 1, 0, 1), kInt64), x.dim(0) - 1, "batch index");
  const Expr row = ExpandDims(image, 2) * static_cast<double>(x.dim(2)) + rows.start;
  const Expr first = row * static_cast<double>(x.dim(3)) + SwapAxes(columns.start, 1, 2);
  const Exprs patches = {first, BroadcastTo(rows.count, first.shape()),
                         BroadcastTo(SwapAxes(columns.count, 1, 2), first.shape())};
  const Expr pixels = Reshape(ChannelsLast(x), {-1, x.dim(1)});
  const Expr winners = Emit(primitives::PatchWinners{x.dim(3)},
                            {pixels, Reshape(Apply("stack", patches, {{"axis", -1}}), {-1, 3})})[0];
  const Expr maxima = Reshape(Take(AroundAxis(pixels, 0), AroundAxis(winners, 0)),
                              {boxes, bins[0], bins[1], x.dim(1)});
  const Expr is_empty = Or(ExpandDims(rows.is_empty, 2), ExpandDims(columns.is_empty, 1));
  return ChannelsFirst(Where(is_empty, 0, maxima));
}

// One coordinate at a time, since a pair is too short for a vector.
Expr Corners(Expr boxes, bool centred) {
  const Exprs given = Split(Reshape(boxes, {-1, 4}), 1, {1, 1, 1, 1});
  Exprs corners(4);
  for (int axis = 0; axis < 2; ++axis) {
    const Expr a = centred ? given[axis] - given[axis + 2] / 2 : given[axis];
    const Expr b = centred ? given[axis] + given[axis + 2] / 2 : given[axis + 2];
    corners[axis] = Minimum(a, b);
    corners[axis + 2] = Maximum(a, b);
  }
  return Reshape(Concat(corners, 1), boxes.shape());
}

Expr NonMaxSuppression(const Call& call) {
  const Expr boxes = call[0];
  const Expr scores = call[1];
  Require(scores.rank() == 3 && boxes.shape() == Shape{scores.dim(0), scores.dim(2), 4}, "boxes ",
          ToString(boxes), " and scores ", ToString(scores),
          " must be [batch, count, 4] and [batch, classes, count].");
  const int64_t count = scores.dim(2);
  const int64_t most = call[2] ? std::min(call[2].ReadInt(), count) : 0;
  if (most <= 0 || scores.size() == 0) return Full(boxes, {kInt64, {0, 3}}, 0);
  Exprs operands = {Corners(boxes, call.Bool("center_point_box")), scores,
                    call[3] ? AsScalar(call[3], "iou_threshold") : Scalar(boxes, 0)};
  if (call[4]) operands.push_back(AsScalar(call[4], "score_threshold"));
  const Expr kept = Emit(primitives::Suppress{most}, operands)[0];
  const Expr places = SwapAxes(Apply("nonzero", {kept >= 0}), 0, 1);
  return Concat({Slice(places, 1, 0, 2), ExpandDims(Apply("gather_nd", {kept, places}), 1)}, 1);
}

}  // namespace

void AddBoxesOps(OpRegistry& registry) {
  registry.Add({
      .name = "roi_align",
      .doc = "Cuts each box (left, top, right, bottom) of an image into bins, and gives the mean "
             "of sampling_ratio^2 linear samples in each, or of about one for each pixel if that "
             "is 0. Mode max takes the largest weighted pixel of any sample, as ONNX does. "
             "output_half_pixel is torchvision's aligned=False. The boxes have a gradient too.",
      .inputs = {"x", Setting("boxes"), Index("batch_indices")},
      .attrs = {{"output_height", 1},
                {"output_width", 1},
                {"sampling_ratio", 0},
                {"spatial_scale", 1.0},
                {"mode", "avg"},
                {"coordinate_transformation_mode", "half_pixel"}},
      .expand = RoiAlign,
      .samples = {"[2,1,2,2]{0,0,0,0,1,2,3,4} [1,4]{0,0,2,2} int64[1]{1} output_width=2 kink "
                  "-> [1,1,1,2]{2,3}",
                  R"([1,1,2,2]{1,2,3,8} [1,4]{0,0,2,2} int64[1]{0} sampling_ratio=1 mode="max" )"
                  "-> [1,1,1,1]{2}",
                  "[2,2,4,5] [2,4]{0.3,0.7,4.6,3.3,1.1,0.2,2.4,5.9} int64[2]{1,0} output_height=2",
                  "[1,2,3,3] [0,4] int64[0]"},
      .rejects = {{"[1,1,2,2] [1,4]{0,0,1,1} int64[1]{1}", "batch index 1"},
                  {"[1,1,2,2] [1,4]{0,0,1e9,1} int64[1]{0}", "the limit"}},
  });
  registry.Add({
      .name = "max_roi_pool",
      .doc = "Rounds each box (image, left, top, right, bottom) to whole pixels, cuts it into "
             "pooled_shape bins, and gives the maximum of each, or 0 for a bin outside the image. "
             "The first maximum gets the gradient.",
      .inputs = {"x", Setting(Untyped("boxes"))},
      .attrs = {RequiredAttr("pooled_shape", AttrType::kInts), {"spatial_scale", 1.0}},
      .expand = MaxRoiPool,
      .samples = {"[1,1,2,3]{1,5,2,4,3,-6} [2,5]{0,0,0,2,0,0,2,1,3,1} pooled_shape=[1,2] kink "
                  "-> [2,1,1,2]{5,5,-6,0} <- [1,1,2,3]{0,2,0,0,0,1}"},
      .rejects = {{"[1,1,2,2] [1,5]{1,0,0,1,1} pooled_shape=[1,1]", "batch index 1"}},
  });
  registry.Add({
      .name = "non_max_suppression",
      .doc = "For each image and class, keeps the best boxes whose score is over score_threshold, "
             "apart from those whose intersection over union with a kept one is over "
             "iou_threshold. A box is two opposite corners, or its centre and size. Each row of "
             "the result is (image, class, box).",
      .inputs = {Setting("boxes"), Setting("scores"), Optional(Index("most_per_class")),
                 Optional(Setting("iou_threshold")), Optional(Setting("score_threshold"))},
      .attrs = {{"center_point_box", false}},
      .no_gradient = true,
      .expand = NonMaxSuppression,
      .samples = {"[1,3,4]{0,0,2,2,2,3,0,0,5,5,6,6} [1,2,3]{1,3,2,4,2,0} int64[]{9} []{0.5} []{0} "
                  "-> int64[3,3]{0,0,1,0,0,2,0,1,0}",
                  "[1,2,4]{1,1,2,2,3,1,2,2} [1,1,2]{1,1} int64[1]{2} center_point_box=true "
                  "-> int64[2,3]{0,0,0,0,0,1}",
                  "[1,2,4] [1,1,2]"},
      .rejects = {{"[1,2,4] [1,1,3]", "[batch, count, 4]"}},
  });
}

}  // namespace flatgrad::ops
