// Reading elements at listed positions.
#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/indexed.h"
#include "ops/support/indexing.h"
#include "ops/support/search.h"

namespace flatgrad::ops {
namespace {

Expr TakeOp(Expr table, Expr indices) { return Emit(primitives::Take(), {table, indices})[0]; }

// The flat positions of the true elements. The plan depends on their number only.
Expr TruePositions(Expr mask) {
  const int64_t count = SumAll(Cast(mask, kInt64)).ReadInt();
  return Emit(primitives::FindTrue{count}, {mask})[0];
}

Expr GatherOp(const Call& call) {
  const Expr x = call[0];
  const Expr indices = AsIndices(call[1]);
  const int axis = x.Axis(call.Int("axis"));
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin(), indices.shape().end());
  if (indices.size() == 1 && indices.IsConstant()) {  // One known position is a view.
    const int64_t index = indices.ReadInt();
    const int64_t position = index < 0 ? index + x.dim(axis) : index;
    if (position >= 0 && position < x.dim(axis)) return Reshape(Slice(x, axis, position, 1), shape);
  }
  return Reshape(Take(AroundAxis(x, axis), Reshape(indices, {1, 1, indices.size(), 1})), shape);
}

Expr GatherElements(const Call& call) {
  Expr x = call[0];
  const Expr indices = AsIndices(call[1]);
  const int axis = x.Axis(call.Int("axis"));
  RequireCorner(call[1], x, axis);
  for (int other = 0; other < x.rank(); ++other) {
    if (other != axis) x = Slice(x, other, 0, indices.dim(other));
  }
  return Reshape(Take(LineByLine(x, axis), LineByLine(indices, axis)), indices.shape());
}

Expr GatherNd(const Call& call) {
  const Expr x = call[0];
  const Expr indices = call[1];
  const int64_t batch_dims = call.Int("batch_dims");
  if (batch_dims < 0 || batch_dims >= indices.rank() || batch_dims + indices.dim(-1) > x.rank() ||
      IntSpan(x.shape()).first(batch_dims) != IntSpan(indices.shape()).first(batch_dims)) {
    Refuse("indices ", ToString(indices), " do not fit ", ToString(x), " with batch_dims ",
           batch_dims, ". The two share the batch axes, and the last axis of the indices holds ",
           "one coordinate for each of the next axes.");
  }
  const int first = static_cast<int>(batch_dims);
  const int end = first + static_cast<int>(indices.dim(-1));
  const Expr positions = FlattenIndices(indices, IntSpan(x.shape()).subspan(first, end - first));
  const int64_t batch = SizeOfAxes(x, 0, first);
  const Expr taken =
      Take(Reshape(x, {batch, 1, SizeOfAxes(x, first, end), SizeOfAxes(x, end, x.rank())}),
           Reshape(positions, {batch, 1, SizeOfAxes(positions, first, positions.rank()), 1}));
  return Reshape(taken, Joined(positions.shape(), IntSpan(x.shape()).subspan(end)));
}

Expr ReverseSequence(const Call& call) {
  const Expr x = call[0];
  const Ints axes = x.Axes({call.Int("batch_axis"), call.Int("time_axis")});
  const int64_t batch = x.dim(axes[0]);
  const int64_t steps = x.dim(axes[1]);
  Require(call[1].shape() == Shape{batch}, "sequence_lens is ", ToString(call[1]), ", but ",
          ToString(x), " holds ", batch, " sequences");
  if (x.size() == 0) return x;
  // The two axes go to the front in the order that they have, and are indexed as one.
  const bool batch_first = axes[0] < axes[1];
  const auto [low, high] = std::minmax(axes[0], axes[1]);
  const Expr front = MoveAxis(MoveAxis(x, low, 0), high, 1);
  const Expr sequence = ArangeAlong(x, batch, batch_first ? 0 : 1, 2);
  const Expr step = ArangeAlong(x, steps, batch_first ? 1 : 0, 2);
  const Expr length = Reshape(CheckedUpTo(call[1], steps, "sequence length"), sequence.shape());
  const Expr source = Where(step < length, length - 1 - step, step);
  const Expr rows = batch_first ? sequence * static_cast<double>(steps) + source
                                : source * static_cast<double>(batch) + sequence;
  const Expr taken = Reshape(Gather(Reshape(front, {batch * steps, -1}), rows, 0), front.shape());
  return MoveAxis(MoveAxis(taken, 1, high), 0, low);
}

Expr Compress(const Call& call) {
  Require(call[1].rank() == 1, "the condition must have one axis, but is ", ToString(call[1]));
  const Expr positions = TruePositions(call[1]);
  if (call.Has("axis")) return Gather(call[0], positions, call.Int("axis"));
  return Gather(Reshape(call[0], {call[0].size()}), positions, 0);
}

Expr Nonzero(Expr x) {
  const Expr positions = ExpandDims(TruePositions(x), 0);
  if (x.rank() == 1) return positions;
  if (x.rank() == 0 || x.size() == 0) return Full(x, {kInt64, {x.rank(), positions.size()}}, 0);
  const Expr strides = ExpandDims(IntsConstant(x, DenseStrides(x.shape())), 1);
  return Apply("floormod", {positions / strides, ExpandDims(IntsConstant(x, x.shape()), 1)});
}

Expr Lookup(const Call& call) {
  const Expr keys = call[1];
  Require(keys.rank() == 1 && keys.shape() == call[2].shape(), "keys ", ToString(keys),
          " and values ", ToString(call[2]), " must be vectors of one length");
  return Apply("gather", {Concat({call[2], Reshape(call[3], {1})}, 0), FindKeys(keys, call[0])});
}

}  // namespace

void AddGathersOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "take",
      .doc = "The gather beneath all others; see Take.",
      .inputs = {"table", Index("indices")},
      .internal = true,
      .expand = TakeOp,
      .bp = [](const Backward& b) { return Exprs{PutOnZeros(b[0].dim(2), b[1], b.upstream())}; },
      .samples = {"[1,1,2,2]{1,2,3,4} int64[1,1,1,2]{1,0} -> [1,1,1,2]{3,2}",
                  "[2,3,4,5] int64[2,1,6,1]~-4..3"},
  }));
  registry.Add(MovingData({
      .name = "gather",
      .doc = "The slices of x at the given positions along an axis, which the axes of the indices "
             "replace. Here and in the other gathers and scatters, a negative index counts from "
             "the end, and one out of range is an error.",
      .inputs = {Weight("x"), Index("indices")},
      .attrs = {{"axis", 0}},
      .expand = GatherOp,
      .samples = {"[3,2]{1,2,3,4,5,6} int32[3]{2,0,-1} -> [3,2]{5,6,1,2,5,6} "
                  "<- [3,2]{1,1,0,0,2,2}",
                  "[2,2]{1,2,3,4} int64[]{1} axis=1 -> [2]{2,4}", "[2,5,19] int64[2,3]~0..4 axis=1",
                  "[3,2] int64[0]"},
      .rejects = {{"[3,2] int64[2]{0,3}", "index 3 is out of range for an axis of size 3"},
                  {"[3] int64[]{-4}", "index -4"},
                  {"[0,2] int64[1]{0}", "size 0"}},
  }));
  registry.Add(MovingData({
      .name = "gather_elements",
      .doc = "One element of x for each index, at the index's own position except along the axis.",
      .inputs = {"x", Index("indices")},
      .attrs = {{"axis", 0}},
      .expand = GatherElements,
      .samples = {"[2,2]{1,2,3,4} int64[2,2]{0,0,1,0} axis=1 -> [2,2]{1,1,4,3} <- [2,2]{2,0,1,1}",
                  "[2,3]{1,2,3,4,5,6} int64[1,2]{-1,0} -> [1,2]{4,2}",
                  "[3,4,5] int64[2,6,5]~0..3 axis=1"},
      .rejects = {{"[2,2] int64[1,3]{0,0,0}", "no larger"}},
  }));
  registry.Add(MovingData({
      .name = "gather_nd",
      .doc = "The slices of x at the coordinates that the last axis of the indices holds. The two "
             "share their first batch_dims axes.",
      .inputs = {"x", Index("indices")},
      .attrs = {{"batch_dims", 0}},
      .expand = GatherNd,
      .samples = {"[2,2]{1,2,3,4} int64[2,2]{1,-2,0,1} -> [2]{3,2}",
                  "[2,2,2]{0,1,2,3,4,5,6,7} int64[2,1]{1,0} batch_dims=1 -> [2,2]{2,3,4,5}",
                  "[3,4,5] int64[2,3,2]~0..2"},
      .rejects = {{"[2,2] int64[1,2]{0,2}", "index 2"}, {"[2] int64[2]{0,0}", "do not fit"}},
  }));
  registry.Add(MovingData({
      .name = "reverse_sequence",
      .doc = "Reverses the first sequence_lens[b] steps of each sequence b, and keeps the rest.",
      .inputs = {"x", Index("sequence_lens")},
      .attrs = {{"batch_axis", 1}, {"time_axis", 0}},
      .expand = ReverseSequence,
      .samples = {"[3,2]{1,2,3,4,5,6} int64[2]{3,2} -> [3,2]{5,4,3,2,1,6}",
                  "[2,1,3]{1,2,3,4,5,6} int64[2]{0,2} batch_axis=0 time_axis=2 "
                  "-> [2,1,3]{1,2,3,5,4,6}"},
      .rejects = {{"[3,1] int64[1]{4}", "sequence length 4"}},
  }));
  registry.Add(MovingData({
      .name = "compress",
      .doc = "The slices along an axis, or without one the elements, where the condition holds. "
             "Those past its end are dropped.",
      .kind = OpKind::kSelection,
      .inputs = {"x", Condition("condition")},
      .attrs = {OptionalAttr("axis", AttrType::kInt)},
      .expand = Compress,
      .samples = {"[3,2]{1,2,3,4,5,6} bool[3]{0,1,1} axis=0 -> [2,2]{3,4,5,6}",
                  "[3,2]{1,2,3,4,5,6} bool[5]{0,1,0,0,1} -> [2]{2,5}", "[2] bool[2]{0,0}"},
      .rejects = {{"[2] bool[3]{1,0,1}", "index 2"}},
  }));
  registry.Add({
      .name = "nonzero",
      .doc = "The coordinates of the non-zero elements, in row-major order, as int64[rank, count].",
      .kind = OpKind::kSelection,
      .inputs = {Condition("x")},
      .dtypes = kAllTypes,
      .no_gradient = true,
      .expand = Nonzero,
      .samples = {"[2,2]{1,0,2,3} -> int64[2,3]{0,1,1,0,0,1}", "[3]{0,0,1} -> int64[1,1]{2}",
                  "[2,1]{0,0}", "[]{1}"},
  });
  registry.Add(MovingData({
      .name = "lookup",
      .doc = "For each element, the value of the last key that equals it, or the default.",
      .inputs = {Untyped("x"), Untyped("keys"), "values", "default"},
      .expand = Lookup,
      .samples =
          {"int64[3]{5,6,7} int64[2]{7,5} [2]{1,2} []{9} -> [3]{2,9,1}",
           "int64[4]{-1,99999,5,999999} int64[3]{99999,5,99999} [3]{1,2,3} []{9} "
           "-> [4]{9,3,2,9}",
           "float32[4]{nan,-0,1,inf} float32[3]{0,nan,2} [3]{1,2,3} []{9} kink -> [4]{2,1,9,9}",
           "int64[2]{5,6} int64[0] [0] []{9} -> [2]{9,9}"},
  }));
}

}  // namespace flatgrad::ops
