// libnd4j's rarer ways to cut, fill and pack arrays.
#include <algorithm>

#include "base/joined.h"
#include "ops/language/registry.h"
#include "ops/support/axes.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// x as a list of parts. Each has the axes that the attribute names, and the list runs over the
// rest.
struct Parts {
  Parts(const Call& call, Expr x) {
    Ints axes = x.Axes(call.IntList("axes"));
    std::ranges::sort(axes);
    order = OtherAxes(x, axes);
    const int64_t count = ElementCount(Permuted(x.shape(), order));
    order = Joined(order, axes);
    list = Reshape(Transpose(x, order), Joined(Ints{count}, Permuted(x.shape(), axes)));
  }

  Ints order;
  Expr list;
};

Exprs Tear(const Call& call) {
  return ApplyAll("unstack", {Parts(call, call[0]).list}, {}, call.output_count());
}

Expr ScatterUpdate(const Call& call) {
  enum Operation : uint8_t { kAdd, kSubtract, kMultiply, kDivide, kSubtractFrom, kDivideInto };
  const int operation = call.Choice("operation", {"add", "subtract", "multiply", "divide",
                                                  "reverse_subtract", "reverse_divide", "replace"});
  const Parts parts(call, call[0]);
  const Expr indices = Reshape(call[1], {call[1].size()});
  const Expr updates = Parts(call, call[2]).list;
  const auto scattered = [&](Expr onto, Expr rows, const char* reduction) {
    return Apply("scatter_nd", {onto, ExpandDims(indices, 1), rows}, {{"reduction", reduction}});
  };
  const Expr x = parts.list;
  const Expr y = operation == kAdd        ? scattered(x, updates, "add")
                 : operation == kSubtract ? scattered(x, -updates, "add")
                 : operation == kMultiply ? scattered(x, updates, "mul")
                 : operation == kDivide   ? x / scattered(Full(x, x.type(), 1), updates, "mul")
                 : operation == kSubtractFrom
                     ? scattered(x, updates - Gather(x, indices, 0), "none")
                 : operation == kDivideInto ? scattered(x, updates / Gather(x, indices, 0), "none")
                                            : scattered(x, updates, "none");
  return Transpose(Reshape(y, Permuted(call[0].shape(), parts.order)),
                   InversePermutation(parts.order));
}

Exprs WhereNp(const Call& call) {
  const Expr condition = call[0];
  const Expr x = call[1];
  const Expr y = call[2];
  if (!x && !y) return ApplyAll("unstack", {Apply("nonzero", {condition})}, {}, condition.rank());
  Require(x && y, "give both x and y, or neither");
  if (condition.shape() != x.shape()) {
    Require(x.rank() > 0 && condition.size() == x.dim(0) && x.shape() == y.shape(),
            "the condition ", ToString(condition), " must have the shape of x ", ToString(x),
            ", or an element for each row of x and of y ", ToString(y));
    return {Where(Reshape(condition, WithSize(Shape(x.rank(), 1), 0, x.dim(0))), x, y)};
  }
  if (y.size() == 1) return {Where(condition, Reshape(y, {}), x)};
  const Expr flat = Reshape(condition, {x.size()});
  const Expr turn = Where(flat, Apply("cumsum", {Cast(flat, kInt64)}, {{"exclusive", true}}), 0);
  return {Where(condition, Gather(Reshape(y, {y.size()}), Reshape(turn, x.shape()), 0), x)};
}

Expr TileToShape(const Call& call) {
  const Shape shape = call.IntList("shape");
  CheckShape(shape);
  const Expr x = WithRank(call[0], static_cast<int>(shape.size()));
  Ints repeats;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t size = std::max<int64_t>(x.dim(axis), 1);
    Require(x.rank() == std::ssize(shape) && shape[axis] / size * x.dim(axis) == shape[axis],
            "copies of ", ToString(call[0]), " do not make the shape ", ToString(shape));
    repeats.push_back(shape[axis] / size);
  }
  return Apply("tile", {x}, {{"repeats", repeats}});
}

Shape BroadcastShape(const Call& call) {
  const auto zeros = [&](Expr sizes) { return Apply("fill", {sizes}); };
  return (zeros(call[0]) + zeros(call[1])).shape();
}

Exprs BroadcastAxes(const Call& call) {
  const size_t rank = BroadcastShape(call).size();
  Shape shapes[] = {call[0].ReadInts(), call[1].ReadInts()};
  for (Shape& shape : shapes) shape.insert(shape.begin(), rank - shape.size(), 1);
  Exprs results;
  for (const Shape& shape : shapes) {
    Ints axes;
    for (size_t axis = 0; axis < rank && shapes[0] != shapes[1]; ++axis) {
      if (shape[axis] == 1) axes.push_back(static_cast<int64_t>(axis));
    }
    results.push_back(Cast(IntsConstant(call[0], axes), call[0].dtype()));
  }
  return results;
}

Expr SparseToDense(const Call& call) {
  const Shape shape = call[1].ReadInts();
  const Expr rest = call[3] ? AsScalar(call[3], "default") : Scalar(call[2], 0);
  const int64_t count = call[2].size();
  return Apply("scatter_nd",
               {BroadcastTo(rest, shape), Reshape(call[0], {count, std::ssize(shape)}),
                Reshape(call[2], {count})});
}

Expr HammingDistance(Expr x, Expr y) {
  const Expr differing = ExpandDims(Apply("bitwise_xor", {x, y}), -1);
  const Expr shifted =
      Apply("rshift_bits", {differing, Arange(x, 8 * int64_t{SizeOf(x.dtype())}, x.dtype())});
  return SumAll(Cast(Apply("bitwise_and", {shifted, Scalar(x, 1)}), kInt64));
}

Expr CompareAndPack(Expr x, Expr threshold) {
  Require(x.rank() > 0 && x.dim(-1) % 8 == 0, "the last axis of ", ToString(x),
          " must have a multiple of 8 elements");
  const Expr set = x.dtype() == kBool ? x : x > AsScalar(threshold, "threshold");
  const Shape bytes = WithSize(x.shape(), x.rank() - 1, x.dim(-1) / 8);
  const Expr worth = Constant(x, Tensor::FromInts({kInt32, {8}}, {128, 64, 32, 16, 8, 4, 2, 1}));
  return Cast(Sum(Where(Reshape(set, Joined(bytes, Ints{8})), worth, 0), {-1}), kUInt8);
}

}  // namespace

void AddLibnd4jArraysOps(OpRegistry& registry) {
  const AttrSpec axes = RequiredAttr("axes", AttrType::kInts);
  registry.Add(MovingData({
      .name = "tear",
      .doc = "Each part of x that runs along the axes, in row-major order of the other axes.",
      .inputs = {"x"},
      .outputs = {Many("parts")},
      .attrs = {axes},
      .expand = Tear,
      .samples = {"[2,1,2]{1,2,3,4} axes=[0] -> [2]{1,3} [2]{2,4}"},
  }));
  registry.Add({
      .name = "scatter_update",
      .doc =
          "Combines the parts of x that the indices name, as tear counts them, with the parts of "
          "updates. The operation is add, subtract, multiply, divide, reverse_subtract, "
          "reverse_divide or replace. With the last three, a part's last update wins.",
      .inputs = {"x", Index("indices"), "updates"},
      .attrs = {axes, {"operation", "add"}},
      .dtypes = kNumbers,
      .expand = ScatterUpdate,
      .samples = {"[2,2]{1,2,3,4} int32[1]{1} [2,1]{5,6} axes=[0] -> [2,2]{1,7,3,10}",
                  R"([2]{8,2} int32[1]{1} [1]{6} axes=[] operation="reverse_divide" -> [2]{8,3})",
                  R"([2]{8,2} int32[2]{0,0} [2]{2,2} axes=[] operation="divide" -> [2]{2,2})"},
  });
  registry.Add(MovingData({
      .name = "where_np",
      .doc = "With a condition alone, the coordinates where it holds, as one result for each axis. "
             "With one of x's shape, x in which those places get y, or y's elements in turn. With "
             "one for each row, the rows of x where it holds, and else of y.",
      .inputs = {Condition("condition"), Optional("x"), Optional("y")},
      .outputs = {Many("results")},
      .expand = WhereNp,
      .samples = {"bool[3]{1,0,1} [3]{1,2,3} [2]{8,9} -> [3]{8,2,9}",
                  "bool[2]{1,0} [2,1]{1,2} [2,1]{8,9} -> [2,1]{1,9}",
                  "bool[2,2]{0,1,1,1} -> int64[3]{0,1,1} int64[3]{1,0,1}"},
  }));
  registry.Add(MovingData({
      .name = "tile_to_shape",
      .doc = "As many copies of x as make the shape.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("shape", AttrType::kInts)},
      .expand = TileToShape,
      .samples = {"[2]{1,2} shape=[1,4] -> [1,4]{1,2,1,2}"},
      .rejects = {{"[2] shape=[3]", "do not make"}},
  }));
  registry.Add({
      .name = "broadcast_dynamic_shape",
      .doc = "The shape to which two shapes broadcast.",
      .inputs = {Index("x_shape"), Index("y_shape")},
      .no_gradient = true,
      .expand =
          [](const Call& call) {
            return Cast(IntsConstant(call[0], BroadcastShape(call)), call[0].dtype());
          },
      .samples = {"int32[3]{2,1,4} int32[2]{3,1} -> int32[3]{2,3,4}"},
  });
  registry.Add({
      .name = "broadcastgradientargs",
      .doc = "For each of two shapes that broadcast, the axes over which its gradient is summed. "
             "Those are its axes of size 1, unless the shapes are equal.",
      .inputs = {Index("x_shape"), Index("y_shape")},
      .outputs = {"x_axes", "y_axes"},
      .no_gradient = true,
      .expand = BroadcastAxes,
      .samples = {"int32[3]{2,1,4} int32[2]{3,4} -> int32[1]{1} int32[1]{0}"},
      .rejects = {{"int32[1]{2} int32[1]{3}", "cannot broadcast"}},
  });
  registry.Add(MovingData({
      .name = "compat_sparse_to_dense",
      .doc = "An array of the shape, with each value at its coordinates and the default elsewhere.",
      .inputs = {Index("indices"), Index("shape"), "values", Optional("default")},
      .expand = SparseToDense,
      .samples = {"int64[2,2]{0,1,1,0} int64[2]{2,2} [2]{5,6} []{9} -> [2,2]{9,5,6,9}"},
  }));
  registry.Add({
      .name = "bits_hamming_distance",
      .doc = "How many bits differ between x and y in all, as int64.",
      .inputs = {"x", "y"},
      .dtypes = kIntegers,
      .no_gradient = true,
      .expand = HammingDistance,
      .samples = {"[2]{5,1} [2]{2,1} -> int64[]{3}", "int16[]{-1} int16[]{1} -> int64[]{15}"},
  });
  registry.Add({
      .name = "compare_and_bitpack",
      .doc =
          "Whether each element exceeds the threshold, as the bits of uint8 along the last axis, "
          "from the highest bit down. Bools become bits as they are.",
      .inputs = {Setting("x"), Setting("threshold")},
      .dtypes = kAllTypes,
      .no_gradient = true,
      .expand = CompareAndPack,
      .samples = {"[8]{1,0,0,0,0,0,1,1} []{0} -> uint8[1]{131}"},
      .rejects = {{"[7] []", "multiple of 8"}},
  });
}

}  // namespace flatgrad::ops
