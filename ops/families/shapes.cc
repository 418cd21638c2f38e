// Ops that report a shape, or make a tensor from one.
#include <algorithm>
#include <cmath>

#include "ops/language/registry.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

Expr ShapeOf(const Call& call) {
  const int64_t rank = call[0].rank();
  const auto bound = [&](int64_t axis) {
    return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
  };
  const int64_t start = bound(call.Int("start"));
  const int64_t end = std::max(start, call.Has("end") ? bound(call.Int("end")) : rank);
  return IntsConstant(call[0], IntSpan(call[0].shape()).subspan(start, end - start));
}

Expr Flatten(const Call& call) {
  const Expr x = call[0];
  const int axis = call.Int("axis") == x.rank() ? x.rank() : x.Axis(call.Int("axis"));
  return Reshape(x, {SizeOfAxes(x, 0, axis), SizeOfAxes(x, axis, x.rank())});
}

Expr Fill(const Call& call) {
  const Expr value = call[1] ? call[1] : call.Constant(Tensor::Scalar(kFloat32, 0));
  return BroadcastTo(AsScalar(value, "value"), RequiredInts(call, 0, "shape"));
}

// Only the count is read, so one plan serves every range of that length.
double RangeCount(Expr start, Expr limit, Expr delta) {
  const double step = delta.ReadFloat();
  Require(step != 0, "delta is 0, so the range would never end");
  if (IsFloat(start.dtype())) return std::ceil(((limit - start) / delta).ReadFloat());
  const auto [low, high] = step > 0 ? std::pair(start, limit) : std::pair(limit, start);
  const Expr span = Cast(high, kUInt64) - Cast(low, kUInt64);  // Exact, where int64 could overflow.
  const Expr stride = step > 0 ? Cast(delta, kUInt64) : -Cast(delta, kUInt64);
  return Where(low < high, (span - 1) / stride + 1, 0).ReadFloat();
}

Expr Range(const Call& call) {
  const Expr start = AsScalar(call[0], "start");
  const Expr delta = AsScalar(call[2], "delta");
  const double count = RangeCount(start, AsScalar(call[1], "limit"), delta);
  Require(count <= static_cast<double>(kMaxElements), "the range would have ", count, " elements");
  return start + Arange(start, static_cast<int64_t>(std::max(count, 0.0)), start.dtype()) * delta;
}

// For the last two axes of x, each element's column less its row.
Expr DiagonalNumbers(Expr x) { return Arange(x, x.dim(-1)) - ArangeAlong(x, x.dim(-2), 0, 2); }

Expr EyeLike(const Call& call) {
  const Expr x = call[0];
  Require(x.rank() == 2, "x must be a matrix, but is ", ToString(x));
  const DType dtype = call.DTypeOr("dtype", x.dtype());
  if (x.size() == 0) return Full(x, {dtype, x.shape()}, 0);
  return Cast(Equal(DiagonalNumbers(x), IntsConstant(x, {call.Int("k")})), dtype);
}

Expr Trilu(const Call& call) {
  const Expr x = call[0];
  Require(x.rank() >= 2, "x must have at least two axes, but is ", ToString(x));
  if (x.size() == 0) return x;
  const Expr k = call[1] ? AsScalar(AsIndices(call[1]), "k") : IntsConstant(x, {call.Int("k")});
  return Where(call.Bool("upper") ? DiagonalNumbers(x) >= k : DiagonalNumbers(x) <= k, x, 0);
}

// The position that each index names, along the new axis.
struct HotPlaces {
  explicit HotPlaces(const Call& call) : depth(call[1].ReadInt()) {
    Require(depth >= 0, "depth is ", depth, ", but must not be negative");
    Require(call[2].size() == 2, "values must hold the off and the on value, but is ",
            ToString(call[2]));
    const Expr indices = ExpandDims(AsIndices(call[0]), call.Int("axis"));
    axis = indices.Axis(call.Int("axis"));
    position = Where(indices < 0, indices + static_cast<double>(depth), indices);
    values = Split(Reshape(call[2], {2}), 0, {1, 1});
  }

  int64_t depth;
  int axis;
  Expr position;
  Exprs values;
};

Expr OneHot(const Call& call) {
  const auto [depth, axis, position, values] = HotPlaces(call);
  return Where(Equal(position, ArangeAlong(position, depth, axis, position.rank())), values[1],
               values[0]);
}

// Among many zeros, writing the one other value is faster than comparing.
Expr OneHotOnZeros(const Call& call) {
  constexpr int64_t kLeastDepth = 16;  // A write costs about as much as so many comparisons.
  const auto [depth, axis, position, values] = HotPlaces(call);
  const double off = values[0].Uniform().value_or(1);
  if (depth < kLeastDepth || off != 0 || std::signbit(off)) return {};
  const Expr lines = LineByLine(position, axis);
  const Expr inside = And(lines >= 0, lines < static_cast<double>(depth));
  return Reshape(PlaceOnZeros(depth, Where(inside, lines, 0), Where(inside, values[1], values[0])),
                 WithSize(position.shape(), axis, depth));
}

}  // namespace

void AddShapesOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "shape_of",
      .doc = "The sizes of x's axes from start up to end, as int64.",
      .kind = OpKind::kSizes,
      .inputs = {Setting("x")},
      .attrs = {{"start", 0}, OptionalAttr("end", AttrType::kInt)},
      .no_gradient = true,
      .expand = ShapeOf,
      .samples = {"[2,0,3] -> int64[3]{2,0,3}", "[2,3,4] start=-9 end=-1 -> int64[2]{2,3}", "[]"},
  }));
  registry.Add(MovingData({
      .name = "size",
      .doc = "The number of x's elements, as an int64 scalar.",
      .kind = OpKind::kSizes,
      .inputs = {Setting("x")},
      .no_gradient = true,
      .expand = [](Expr x) { return IntConstant(x, x.size()); },
      .samples = {"[2,3] -> int64[]{6}"},
  }));
  registry.Add(MovingData({
      .name = "flatten",
      .doc = "x as a matrix, whose rows run over the axes before the given one.",
      .kind = OpKind::kReshape,
      .inputs = {"x"},
      .attrs = {{"axis", 1}},
      .expand = Flatten,
      .samples = {"[1,2,2]{1,2,3,4} -> [1,4]{1,2,3,4}", "[2]{1,2} axis=1 -> [2,1]{1,2}",
                  "[2,0,3] axis=-1"},
      .rejects = {{"[2] axis=2", "no axis 2"}},
  }));
  registry.Add(MovingData({
      .name = "fill",
      .doc = "One value, by default a float32 0, repeated to a shape.",
      .inputs = {Optional(Index("shape")), Optional("value")},
      .attrs = {OptionalAttr("shape", AttrType::kInts)},
      .expand = Fill,
      .samples = {"int64[2]{1,2} [1]{7} -> [1,2]{7,7} <- _ [1]{2}",
                  "int64[1]{2} -> float32[2]{0,0}", "_ [] shape=[0,2]"},
      .rejects = {{"int64[1]{2} [2]", "one element"}},
  }));
  registry.Add({
      .name = "range",
      .doc = "start, start + delta, ... up to but without limit. The count has no gradient.",
      .inputs = {Setting("start"), Setting("limit"), Setting("delta")},
      .dtypes = kNumbers,
      .expand = Range,
      .samples = {"[]{1} []{6} []{2} -> [3]{1,3,5} <- []{3} []{0} []{3}",
                  "int32[]{10} int32[]{4} int32[]{-3} -> int32[2]{10,7}", "[]{3} []{1} []{1}"},
      .rejects = {{"[]{0} []{1} []{0}", "never end"}},
  });
  registry.Add(MovingData({
      .name = "eye_like",
      .doc = "A matrix of x's shape with ones on diagonal k, counted upward, and zeros elsewhere.",
      .inputs = {Setting("x")},
      .attrs = {{"k", 0}, OptionalAttr("dtype", AttrType::kString)},
      .no_gradient = true,
      .expand = EyeLike,
      .samples = {"[2,3] k=1 -> [2,3]{0,1,0,0,0,1}", R"([2,1] dtype="int8" -> int8[2,1]{1,0})"},
      .rejects = {{"[2]", "must be a matrix"}},
  }));
  registry.Add(MovingData({
      .name = "trilu",
      .doc = "Keeps each matrix from diagonal k upward, or else downward, and zeroes the rest.",
      .inputs = {"x", Optional(Index("k"))},
      .attrs = {{"upper", true}, {"k", 0}},
      .expand = Trilu,
      .samples = {"[2,2]{1,2,3,4} -> [2,2]{1,2,0,4}",
                  "[2,2]{1,2,3,4} int64[]{-1} upper=false -> [2,2]{0,0,3,0}", "[2,3,4] k=1"},
  }));
  registry.Add(MovingData({
      .name = "onehot",
      .doc = "Along a new axis of size depth, values[1] at each index and values[0] elsewhere. A "
             "negative index counts from the end, and one out of range is on nowhere.",
      .inputs = {Setting(Untyped("indices")), Setting(Untyped("depth")), Setting("values")},
      .attrs = {{"axis", -1}},
      .expand = OneHot,
      .fast = OneHotOnZeros,
      .samples = {"int64[3]{1,-2,2} int64[]{2} [2]{3,7} -> [3,2]{3,7,7,3,3,3}",
                  "int32[2]{2,0} int64[1]{3} [2]{0,1} axis=0 -> [3,2]{0,1,0,0,1,0}"},
      .rejects = {{"int64[1]{0} int64[]{-1} [2]", "depth is -1"}},
  }));
}

}  // namespace flatgrad::ops
