// Ops that show the same elements in another shape or order.
#include <algorithm>

#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

Ints RequiredList(const Call& call, absl::string_view name) {
  std::optional<Ints> list = call.IntsFrom(1, name);
  if (!list) Refuse("the op needs ", Quoted(name), ", as an attribute or as its second input");
  return *std::move(list);
}

Expr ReshapeOp(const Call& call) {
  const Expr x = call[0];
  const Ints asked = RequiredList(call, "shape");
  Shape shape = asked;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && call.Bool("zero_copies")) shape[axis] = x.dim(axis);
  }
  auto* const inferred = std::ranges::find(shape, -1);
  if (inferred != shape.end()) *inferred = 1;
  CheckShape(shape);
  const int64_t known = ElementCount(shape);
  if (inferred != shape.end() && known > 0) *inferred = x.size() / known;
  if (ElementCount(shape) != x.size()) {
    Refuse("cannot reshape ", ToString(x), ", which has ", x.size(), " elements, to ",
           ToString(asked));
  }
  return EmitReshape(x, shape);
}

Expr ExpandDimsOp(const Call& call) {
  const Expr x = call[0];
  const Ints axes = RequiredList(call, "axes");
  const int64_t rank = x.rank() + std::ssize(axes);
  Shape shape(rank, kAnySize);
  for (const int64_t axis : axes) {
    if (axis < -rank || axis >= rank || shape[(axis + rank) % rank] == 1) {
      Refuse("cannot insert axes ", ToString(axes), " into ", ToString(x));
    }
    shape[(axis + rank) % rank] = 1;
  }
  int next = 0;
  for (int64_t& size : shape) {
    if (size == kAnySize) size = x.dim(next++);
  }
  return Reshape(x, shape);
}

Expr SqueezeOp(const Call& call) {
  const Expr x = call[0];
  const Ints axes = x.Axes(call.IntsFrom(1, "axes").value_or(Ints{}));
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axes.empty() ? x.dim(axis) != 1 : std::ranges::count(axes, axis) == 0) {
      shape.push_back(x.dim(axis));
    } else if (x.dim(axis) != 1) {
      Refuse("cannot squeeze axis ", axis, " of ", ToString(x), ", since its size is not 1");
    }
  }
  return Reshape(x, shape);
}

Ints PermutationOf(const Call& call) {
  const Expr x = call[0];
  Ints permutation = call.IntsFrom(1, "permutation").value_or(Ints{});
  if (permutation.empty()) {
    permutation = Iota(x.rank());
    std::ranges::reverse(permutation);
  }
  if (std::ssize(permutation) != x.rank()) {
    Refuse("permutation ", ToString(permutation), " does not list each axis of ", ToString(x));
  }
  return x.Axes(permutation);
}

Expr BroadcastOp(const Call& call) {
  const Ints asked = RequiredList(call, "shape");
  CheckShape(asked);
  const std::optional<Shape> shape = BroadcastShapes(call[0].shape(), asked);
  if (!shape || (*shape != asked && !call.Bool("both_ways"))) {
    Refuse("cannot broadcast ", ToString(call[0]), " to shape ", ToString(asked));
  }
  return EmitBroadcast(call[0], *shape);
}

Expr Narrow(const Call& call) {
  const Expr x = call[0];
  const int axis = x.Axis(call.Int("axis"));
  const int64_t start = call.Int("start");
  const int64_t count = call.Int("count");
  const int64_t step = call.Int("step");
  const auto inside = [&](int64_t index) { return index >= 0 && index < x.dim(axis); };
  int64_t last = 0;
  if (count < 0 || step == 0 ||
      (count > 0 && (!inside(start) || __builtin_mul_overflow(count - 1, step, &last) ||
                     __builtin_add_overflow(start, last, &last) || !inside(last)))) {
    Refuse("cannot take ", count, " elements from ", start, " in steps of ", step, " along axis ",
           axis, " of ", ToString(x));
  }
  return EmitSlice(x, axis, start, count, step);
}

// Spreads the upstream back over zeros.
Exprs NarrowBp(const Backward& b) {
  const int axis = b[0].Axis(b.Int("axis"));
  const int64_t count = b.Int("count");
  if (count == 0) return {};
  int64_t start = b.Int("start");
  int64_t step = count > 1 ? b.Int("step") : 1;
  Expr spread = b.upstream();
  if (step < 0) {
    spread = Slice(spread, axis, count - 1, count, -1);
    start += (count - 1) * step;
    step = -step;
  }
  const int64_t span = (count - 1) * step + 1;
  if (step > 1) {
    Shape shape = spread.shape();
    shape[axis] *= step;
    const Expr column = ExpandDims(spread, axis + 1);
    spread = Reshape(Concat({column, FullAlong(column, axis + 1, step - 1, 0)}, axis + 1), shape);
    spread = Slice(spread, axis, 0, span);
  }
  const int64_t after = b[0].dim(axis) - start - span;
  return {
      Concat({FullAlong(spread, axis, start, 0), spread, FullAlong(spread, axis, after, 0)}, axis)};
}

}  // namespace

void AddViewsOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "reshape",
      .doc = "x in another shape, given as an attribute or an input. One size may be -1, and is "
             "inferred. With zero_copies, a 0 keeps x's size on that axis.",
      .kind = OpKind::kReshape,
      .inputs = {"x", Optional(Index("shape"))},
      .attrs = {OptionalAttr("shape", AttrType::kInts), {"zero_copies", false}},
      .expand = ReshapeOp,
      .bp = [](const Backward& b) { return Exprs{Reshape(b.upstream(), b[0].shape())}; },
      .samples = {"[2,2]{1,2,3,4} shape=[-1] -> [4]{1,2,3,4}", "[2,3,4] int64[2]{4,6}",
                  "[2,3,4] shape=[0,-1] zero_copies=true", "[1] shape=[]", "[0,3] shape=[2,0]"},
      .rejects = {{"[2,3] shape=[4,-1]", "cannot reshape"}, {"[2]", "needs \"shape\""}},
  }));
  registry.Add(MovingData({
      .name = "expand_dims",
      .synonyms = {"unsqueeze"},
      .doc = "Inserts axes of size 1, at positions counted in the result.",
      .kind = OpKind::kReshape,
      .inputs = {"x", Optional(Index("axes"))},
      .attrs = {OptionalAttr("axes", AttrType::kInts)},
      .expand = ExpandDimsOp,
      .samples = {"[2]{1,2} axes=[-1,0] -> [1,2,1]{1,2}"},
      .rejects = {{"[2] axes=[3]", "cannot insert"}},
  }));
  registry.Add(MovingData({
      .name = "squeeze",
      .doc = "Removes the given axes of size 1, or all of them.",
      .kind = OpKind::kReshape,
      .inputs = {"x", Optional(Index("axes"))},
      .attrs = {OptionalAttr("axes", AttrType::kInts)},
      .expand = SqueezeOp,
      .samples = {"[1,2,1]{1,2} -> [2]{1,2}", "[1,2,1]{1,2} axes=[-1] -> [1,2]{1,2}"},
      .rejects = {{"[2] axes=[0]", "not 1"}},
  }));
  registry.Add(MovingData({
      .name = "move_axis",
      .doc = "x with one axis in another place, and the others in their order.",
      .inputs = {"x"},
      .attrs = {{"from", 0}, {"to", 0}},
      .expand =
          [](const Call& call) { return MoveAxis(call[0], call.Int("from"), call.Int("to")); },
      .samples = {"[2,1,2]{1,2,3,4} from=-1 -> [2,2,1]{1,3,2,4}", "[2,3,4] to=2"},
      .rejects = {{"[2] to=1", "no axis 1"}},
  }));
  registry.Add(MovingData({
      .name = "transpose",
      .synonyms = {"permute"},
      .doc = "Axis i of the result is axis permutation[i] of x. The default reverses the axes.",
      .kind = OpKind::kTranspose,
      .inputs = {"x", Optional(Index("permutation"))},
      .attrs = {OptionalAttr("permutation", AttrType::kInts)},
      .expand = [](const Call& call) { return EmitTranspose(call[0], PermutationOf(call)); },
      .bp =
          [](const Backward& b) {
            return Exprs{Transpose(b.upstream(), InversePermutation(PermutationOf(b)))};
          },
      .samples = {"[2,2]{1,2,3,4} -> [2,2]{1,3,2,4}", "[2,3,17] permutation=[1,2,0]", "[]"},
      .rejects = {{"[2,3] permutation=[0]", "each axis"}},
  }));
  registry.Add(MovingData({
      .name = "broadcast_to",
      .doc = "x repeated to a shape. With both_ways, the shape also broadcasts against x.",
      .kind = OpKind::kRepeat,
      .inputs = {"x", Optional(Index("shape"))},
      .attrs = {OptionalAttr("shape", AttrType::kInts), {"both_ways", false}},
      .expand = BroadcastOp,
      .bp = [](const Backward& b) { return Exprs{b.upstream()}; },
      .samples = {"[2,1]{1,2} shape=[2,2] -> [2,2]{1,1,2,2}", "[3,1] shape=[2,1,4] both_ways=true"},
      .rejects = {{"[3] shape=[1]", "cannot broadcast"}},
  }));
  registry.Add(MovingData({
      .name = "narrow",
      .doc = "The elements start, start + step, ... along one axis, all of which must exist.",
      .inputs = {"x"},
      .attrs = {{"axis", 0}, {"start", 0}, RequiredAttr("count", AttrType::kInt), {"step", 1}},
      .expand = Narrow,
      .bp = NarrowBp,
      .samples = {"[5]{0,1,2,3,4} start=4 count=2 step=-3 -> [2]{4,1} <- [5]{0,1,0,0,1}",
                  "[3,8,2] axis=1 start=1 count=3 step=2", "[3,20] axis=-1 start=2 count=17",
                  "[3] count=0"},
      .rejects = {{"[3] start=2 count=2", "cannot take"}},
  }));
}

}  // namespace flatgrad::ops
