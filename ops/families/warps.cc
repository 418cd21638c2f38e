// Sampling images along a grid of positions.
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/bilinear.h"
#include "ops/primitives/blend.h"
#include "ops/support/indexing.h"
#include "ops/support/taps.h"
#include "ops/support/windows.h"

namespace flatgrad::ops {
namespace {

Expr BlendOp(const Call& call) {
  const primitives::Blend blend = {static_cast<primitives::BlendPart>(call.Int("part")),
                                   call.Int("size")};
  if (call[1].size() > 0 && call[2].size() > 0) return Emit(blend, call.inputs())[0];
  return Full(call[0], blend.Infer({call[0].type(), call[1].type(), call[2].type()})[0], 0);
}

// The upstream takes the result's place among the three factors, and the other two are solved for.
Exprs BlendBp(const Backward& b) {
  const int computed = static_cast<int>(b.Int("part"));
  Exprs factors = {b[1], b[2]};
  factors.insert(factors.begin() + computed, b.upstream());
  Exprs gradients = {Expr()};
  for (int part = 0; part < 3; ++part) {
    if (part == computed) continue;
    gradients.push_back(Apply("blend",
                              {b[0], factors[part == 0 ? 1 : 0], factors[part == 2 ? 1 : 2]},
                              {{"part", part}, {"size", b.Int("size")}}));
  }
  return gradients;
}

enum class Filter : uint8_t { kLinear, kNearest, kCubic };
enum class Padding : uint8_t { kZeros, kBorder, kReflection };

// Brings positions outside an axis back onto it. Where they are clipped, their slope is 0.
Expr Padded(const Call& call, Expr at, int64_t size) {
  const auto padding =
      static_cast<Padding>(call.Choice("padding_mode", {"zeros", "border", "reflection"}));
  if (padding == Padding::kZeros) return at;
  const auto last = static_cast<double>(size - 1);
  const double margin = call.Bool("align_corners") ? 0 : 0.5;
  if (padding == Padding::kReflection && size > 1) {
    const double span = last + 2 * margin;
    const Expr phase = Apply("floormod", {at + margin, Scalar(at, 2 * span)});
    at = Where(phase > span, 2 * span - phase, phase) - margin;
  }
  return Where(at <= 0, 0, Where(at >= last, last, at));
}

// Keys's cubic convolution, with a = -0.75.
Taps CubicTaps(const Call& call, Expr at, int64_t size) {
  constexpr double kA = -0.75;
  const auto near = [](Expr d) { return ((kA + 2) * d - (kA + 3)) * d * d + 1; };
  const auto far = [](Expr d) { return ((kA * d - 5 * kA) * d + 8 * kA) * d - 4 * kA; };
  const Expr beyond = at - Floor(at);
  return TapsAt(Padded(call, Floor(at) + (Arange(at, 4, at.dtype()) - 1), size),
                Concat({far(beyond + 1), near(beyond), near(1 - beyond), far(2 - beyond)}, -1),
                size);
}

Filter FilterOf(const Call& call) {
  return static_cast<Filter>(call.Choice("mode", {"linear", "nearest", "cubic"}));
}

// Where the grid's points lie along a spatial axis, in pixels, as [batch, count, 1].
Expr PointsAlong(const Call& call, int axis) {
  const Expr x = call[0];
  const Expr grid = call[1];
  const int rank = SpatialRank(x);
  Require(grid.rank() == x.rank() && grid.dim(0) == x.dim(0) && grid.dim(-1) == rank,
          "the grid is ", ToString(grid), ", but for x: ", ToString(x), " it must be [", x.dim(0),
          ", ", rank, " spatial axes, ", rank, "].");
  const Expr points = Reshape(grid, {x.dim(0), SizeOfAxes(grid, 1, rank + 1), rank});
  const Expr unit = Slice(points, 2, rank - 1 - axis, 1);
  const auto length = static_cast<double>(x.dim(2 + axis));
  return call.Bool("align_corners") ? (unit + 1) / 2 * (length - 1) : ((unit + 1) * length - 1) / 2;
}

Taps GridTaps(const Call& call, Expr at, int64_t size) {
  switch (FilterOf(call)) {
    case Filter::kLinear:
      return LinearTaps(Squeeze(Padded(call, at, size), -1), size);
    case Filter::kNearest:
      return TapsAt(Apply("round", {Padded(call, at, size)}), Full(at, at.type(), 1), size);
    case Filter::kCubic:
      break;
  }
  return CubicTaps(call, at, size);
}

Expr GridSample(const Call& call) {
  const Expr x = call[0];
  const Expr grid = call[1];
  const int rank = SpatialRank(x);
  Taps taps;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = x.dim(2 + axis);
    const Taps along = GridTaps(call, PointsAlong(call, axis), size);
    taps = axis == 0 ? along : Crossed(taps, along, size);
  }
  const Expr images = Reshape(ChannelsLast(x), {x.dim(0), SizeOfAxes(x, 2, x.rank()), x.dim(1)});
  return ChannelsFirst(Reshape(Blend(images, taps), WithSize(grid.shape(), rank + 1, x.dim(1))));
}

// With few channels, a list of each point's taps would cost more than reading the pixels.
Expr SampleFewChannels(const Call& call) {
  constexpr int64_t kMostChannels = 12;
  const Expr x = call[0];
  if (x.rank() != 4 || x.size() == 0 || x.dim(1) > kMostChannels ||
      x.dim(2) * x.dim(3) >= 1 << 24 || FilterOf(call) != Filter::kLinear ||
      !Supports(primitives::Bilinear(), x)) {
    return {};
  }
  const auto along = [&](int axis) {
    return Squeeze(Padded(call, PointsAlong(call, axis), x.dim(2 + axis)), -1);
  };
  const Expr samples = Emit(primitives::Bilinear(), {x, along(0), along(1)})[0];
  return Reshape(samples, {x.dim(0), x.dim(1), call[1].dim(1), call[1].dim(2)});
}

Expr AffineGrid(const Call& call) {
  const Expr theta = call[0];
  const Ints size = RequiredInts(call, 1, "size");
  const int rank = static_cast<int>(size.size()) - 2;
  CheckShape(size);
  Require(rank > 0 && theta.shape() == Shape{size[0], rank, rank + 1}, "theta is ", ToString(theta),
          ", but for images of size ", ToString(size),
          " it must be [batch, spatial axes, spatial axes + 1].");
  // The last spatial axis is joined to that of the coordinates, which alone is too short for
  // vectors.
  Shape shape(size.begin() + 1, size.end());
  shape[0] = size[0];
  const Shape row = {size[0], size.back(), rank};
  const auto joined = [&](Expr x) {
    Shape spread(rank + 1, 1);
    spread.front() = size[0];
    spread.back() = size.back() * rank;
    return Reshape(BroadcastTo(x, row), spread);
  };
  const auto column = [&](int index) { return SwapAxes(Slice(theta, 2, index, 1), 1, 2); };
  const auto units = [&](int axis, int place, int axes) {
    const int64_t count = size[2 + axis];
    const auto last = static_cast<double>(count - 1);
    return (2 * ArangeAlong(theta, count, place, axes, theta.dtype()) - last) /
           (call.Bool("align_corners") && count > 1 ? last : last + 1);
  };
  Expr grid = joined(MulAdd(units(rank - 1, 1, 3), column(0), column(rank)));
  for (int axis = rank - 1; axis-- > 0;) {
    grid = MulAdd(units(axis, 1 + axis, rank + 1), joined(column(rank - 1 - axis)), grid);
  }
  shape.push_back(rank);
  return Reshape(grid, shape);
}

}  // namespace

void AddWarpsOps(OpRegistry& registry) {
  registry.Add({
      .name = "blend",
      .doc = "The weighted gather beneath all sampling, and its partners; see primitives::Blend.",
      .inputs = {Index("indices"), "first", "second"},
      .attrs = {RequiredAttr("part", AttrType::kInt), RequiredAttr("size", AttrType::kInt)},
      .internal = true,
      .expand = BlendOp,
      .bp = BlendBp,
      .samples = {"int64[1,1,2]{1,-1} [1,2,1]{3,4} [1,1,2]{2,9} part=2 size=2 -> [1,1,1]{8}"},
  });
  registry.Add({
      .name = "grid_sample",
      .doc = "Reads x [batch, channels, 1 to 3 spatial axes] at the points of a grid [batch, "
             "spatial axes, coordinates], as PyTorch does. Coordinates list the last axis first, "
             "and run from -1 to 1 between the image's edges, or with align_corners between its "
             "corner pixels. The mode is linear, nearest or cubic; the padding zeros, border or "
             "reflection.",
      .inputs = {"x", "grid"},
      .attrs = {{"mode", "linear"}, {"padding_mode", "zeros"}, {"align_corners", false}},
      .expand = GridSample,
      .fast = SampleFewChannels,
      .samples = {"[1,1,2,2]{1,2,3,4} [1,1,2,2]{0,0,1,0.25} -> [1,1,1,2]{2.5,1.75} "
                  "<- [1,1,2,2]{0.25,0.375,0.25,0.625} [1,1,2,2]{1,2,-3.5,1}",
                  R"([1,1,3]{1,2,4} [1,2,1]{1.5,-3.25} padding_mode="reflection" )"
                  "align_corners=true -> [1,1,2]{3,3.5}",
                  R"([1,1,2]{1,2} [1,2,1]{-2,0.25} mode="nearest" padding_mode="border" )"
                  "-> [1,1,2]{1,2}",
                  R"([1,1,4]{0,0,8,0} [1,1,1]{0} mode="cubic" -> [1,1,1]{4.75})",
                  R"([2,3,3,4] [2,2,3,2] mode="cubic" padding_mode="reflection")",
                  "[1,2,2,3,2] [1,2,1,2,3]~-1..1", "[2,1,2,2] [2,0,3,2]"},
      .rejects = {{"[1,1,2,2] [1,2,2,3]", "the grid is"}},
  });
  registry.Add({
      .name = "affine_grid",
      .doc = "The grid for grid_sample that applies the matrices theta [batch, axes, axes + 1] to "
             "the pixels of images whose size is [batch, channels, spatial axes].",
      .inputs = {"theta", Optional(Index("size"))},
      .attrs = {OptionalAttr("size", AttrType::kInts), {"align_corners", false}},
      .expand = AffineGrid,
      .samples = {"[1,2,3]{2,0,1,0,1,3} int64[4]{1,5,1,2} -> [1,1,2,2]{0,3,2,3}",
                  "[1,1,2]{1,0} size=[1,1,3] align_corners=true -> [1,3,1]{-1,0,1}",
                  "[2,3,4] size=[2,1,2,3,2]"},
      .rejects = {{"[1,2,2] size=[1,1,2,2]", "theta is"}},
  });
}

}  // namespace flatgrad::ops
