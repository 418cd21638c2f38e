// Ops of libnd4j that need a rank or a size, so that a reader cannot spell them out.
#include <algorithm>
#include <limits>

#include "base/joined.h"
#include "ops/language/registry.h"
#include "ops/support/axes.h"
#include "ops/support/indexing.h"
#include "ops/support/windows.h"

namespace flatgrad::ops {
namespace {

Expr StridedSlice(const Call& call) {
  Expr x = call[0];
  const Ints begin = RequiredInts(call, 1, "begin");
  const Ints end = RequiredInts(call, 2, "end");
  const Ints strides = call.IntsFrom(3, "strides").value_or(Ints(begin.size(), 1));
  const int64_t count = std::ssize(begin);
  Require(end.size() == begin.size() && strides.size() == begin.size() && count <= kMaxRank,
          "begin, end and strides must have one length, of at most ", kMaxRank);
  constexpr int64_t kFar = std::numeric_limits<int64_t>::max();
  const auto marked = [&](const char* mask, int64_t i) { return (call.Int(mask) >> i & 1) != 0; };
  int64_t axis = 0;
  bool seen_ellipsis = false;
  for (int64_t i = 0; i < count; ++i) {
    if (marked("ellipsis_mask", i)) {
      Require(!seen_ellipsis, "ellipsis_mask marks more than one place");
      seen_ellipsis = true;
      int64_t last = x.rank();
      for (int64_t j = i + 1; j < count; ++j) last -= marked("new_axis_mask", j) ? 0 : 1;
      axis = std::max(axis, last);
    } else if (marked("new_axis_mask", i)) {
      x = ExpandDims(x, axis++);
    } else if (marked("shrink_axis_mask", i)) {
      x = Gather(x, IntConstant(x, begin[i]), axis);
    } else {
      const int64_t last = strides[i] > 0 ? kFar : -kFar;
      x = Apply("slice", {x},
                {{"starts", marked("begin_mask", i) ? -last : begin[i]},
                 {"ends", marked("end_mask", i) ? last : end[i]},
                 {"axes", axis++},
                 {"steps", strides[i]}});
    }
  }
  return x;
}

Expr Linspace(const Call& call) {
  const Expr start = AsScalar(call[0], "start");
  const int64_t count = call[2].ReadInt();
  const Expr share =
      Arange(start, count, start.dtype()) / static_cast<double>(std::max<int64_t>(count - 1, 1));
  return start * (1 - share) + AsScalar(call[1], "stop") * share;
}

Expr AlignTo(const Call& call) {
  const Expr like = call[1];
  const Ints axes = like.Axes(call.IntList("axes"));
  Shape shape(like.rank(), 1);
  for (const int64_t axis : axes) shape[axis] = like.dim(axis);
  Require(call[0].size() == ElementCount(shape), ToString(call[0]), " does not cover axes ",
          ToString(axes), " of ", ToString(like));
  return Reshape(call[0], shape);
}

// x as a matrix whose rows run over all axes but `summed`. Their sizes are appended to `kept`.
Expr AsMatrix(Expr x, IntSpan summed, Shape& kept) {
  const Ints others = OtherAxes(x, summed);
  kept = Joined(kept, Permuted(x.shape(), others));
  return Apply("flatten", {Transpose(x, Joined(others, summed))}, {{"axis", std::ssize(others)}});
}

Expr TensorProduct(const Call& call) {
  const Ints axes_a = call[0].Axes(call.IntList("axes_a"));
  const Ints axes_b = call[1].Axes(call.IntList("axes_b"));
  Require(Permuted(call[0].shape(), axes_a) == Permuted(call[1].shape(), axes_b), "axes ",
          ToString(axes_a), " of ", ToString(call[0]), " do not match axes ", ToString(axes_b),
          " of ", ToString(call[1]));
  Shape shape;
  const Expr a = AsMatrix(call[0], axes_a, shape);
  const Expr b = AsMatrix(call[1], axes_b, shape);
  return Reshape(MatMul(a, SwapAxes(b, 0, 1)), shape);
}

// The operands that space_to_batch and its inverse share.
struct Blocks {
  explicit Blocks(const Call& call) : sizes(call[1].ReadInts()), count(std::ssize(sizes)) {
    CheckShape(sizes);
    Require(ElementCount(sizes) > 0 && count < call[0].rank() && call[2].shape() == Shape{count, 2},
            "blocks ", ToString(sizes), " and margins ", ToString(call[2]), " do not fit ",
            ToString(call[0]));
    margins = SwapAxes(AsIndices(call[2]), 0, 1);
    for (int64_t axis = 1; axis <= count; ++axis) axes.push_back(axis);
    // From [batch, steps, block, steps, block, ..., rest] to [blocks..., batch, steps..., rest].
    for (const int64_t axis : axes) order.push_back(2 * axis);
    order.push_back(0);
    for (const int64_t axis : axes) order.push_back(2 * axis - 1);
    order.push_back(2 * count + 1);
  }

  Ints sizes;
  int64_t count;
  Expr margins;  // As pad takes them.
  Ints axes;
  Ints order;
};

Expr SpaceToBatch(const Call& call) {
  const Blocks blocks(call);
  const Expr x = Apply("pad", {call[0], blocks.margins}, {{"axes", blocks.axes}});
  Shape cut = {x.dim(0)};
  Shape shape = x.shape();
  for (const int64_t axis : blocks.axes) {
    const int64_t block = blocks.sizes[axis - 1];
    Require(shape[axis] % block == 0, "axis ", axis, " has ", shape[axis],
            " elements with its padding, which do not divide into blocks of ", block);
    cut.insert(cut.end(), {shape[axis] /= block, block});
  }
  cut.push_back(SizeOfAxes(x, static_cast<int>(blocks.count) + 1, x.rank()));
  const Expr moved = Transpose(Reshape(x, cut), blocks.order);
  shape[0] *= ElementCount(blocks.sizes);
  return Reshape(moved, shape);
}

Expr BatchToSpace(const Call& call) {
  const Blocks blocks(call);
  const Expr x = call[0];
  Shape shape = x.shape();
  Require(shape[0] % ElementCount(blocks.sizes) == 0, "the batch of ", ToString(x),
          " does not divide into blocks ", ToString(blocks.sizes));
  Shape cut = blocks.sizes;
  cut.push_back(shape[0] /= ElementCount(blocks.sizes));
  for (const int64_t axis : blocks.axes) cut.push_back(shape[axis]);
  cut.push_back(SizeOfAxes(x, static_cast<int>(blocks.count) + 1, x.rank()));
  const Expr moved = Transpose(Reshape(x, cut), InversePermutation(blocks.order));
  for (const int64_t axis : blocks.axes) shape[axis] *= blocks.sizes[axis - 1];
  return Apply("pad", {Reshape(moved, shape), -blocks.margins}, {{"axes", blocks.axes}});
}

Expr ImageToColumns(const Call& call) {
  Expr x = call[0];
  const int rank = SpatialRank(x);
  const PaddedWindow padded =
      SlideWindow(call, x, WindowList(call, "kernel_shape", rank, 1, 1), false);
  Ints order = Iota(2 + 2 * rank);
  for (int index = 0; index < rank; ++index) {
    const WindowAxis& along = AxesInUse(padded.window, rank)[index];
    const int axis = 2 + 2 * index;
    x = Apply("pad", {x},
              {{"pads", Ints{along.pad, padded.end_pads[index]}},
               {"axes", axis},
               {"value", call.Float("value")}});
    const Expr taps = ArangeAlong(x, along.kernel, 0, 2) * static_cast<double>(along.dilation);
    x = Gather(x, taps + Arange(x, along.output) * static_cast<double>(along.stride), axis);
    order[2 + index] = axis;
    order[2 + rank + index] = axis + 1;
  }
  return Transpose(x, order);
}

// No pass knows that the condition always holds, so all that it reads is computed.
Expr After(const Call& call) {
  Expr x = call[0];
  for (const Expr awaited : call.inputs().subspan(1)) {
    const Expr truth = Apply("reduce_all", {awaited});
    x = Apply("assert", {Or(truth, Not(truth)), x});
  }
  return x;
}

}  // namespace

void AddLibnd4jOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "strided_slice",
      .doc = "TensorFlow's x[begin:end:stride, ...]. Bit i of a mask makes entry i an open begin, "
             "an open end, an ellipsis, a new axis, or a single index whose axis goes away.",
      .inputs = {"x", Optional(Index("begin")), Optional(Index("end")), Optional(Index("strides"))},
      .attrs = {OptionalAttr("begin", AttrType::kInts),
                OptionalAttr("end", AttrType::kInts),
                OptionalAttr("strides", AttrType::kInts),
                {"begin_mask", 0},
                {"end_mask", 0},
                {"ellipsis_mask", 0},
                {"new_axis_mask", 0},
                {"shrink_axis_mask", 0}},
      .expand = StridedSlice,
      .samples = {"[2,3]{1,2,3,4,5,6} begin=[-1,0] end=[0,0] strides=[1,-2] shrink_axis_mask=1 "
                  "begin_mask=2 end_mask=2 -> [2]{6,4}",
                  "[2,3]{1,2,3,4,5,6} int32[3]{0,1,0} int32[3]{0,2,0} ellipsis_mask=1 "
                  "new_axis_mask=4 -> [2,1,1]{2,5}"},
      .rejects = {{"[2] begin=[2] end=[3] shrink_axis_mask=1", "index 2"},
                  {"[2] begin=[0,0] end=[1,1]", "no axis 1"}},
  }));
  registry.Add({
      .name = "linspace",
      .doc = "count evenly spaced numbers from start to stop, both included.",
      .inputs = {"start", "stop", Index("count")},
      .expand = Linspace,
      .samples = {"[]{1} []{2} int32[]{5} -> [5]{1,1.25,1.5,1.75,2}",
                  "[]{3} []{9} int64[]{1} -> [1]{3}"},
  });
  registry.Add(MovingData({
      .name = "align_to",
      .doc = "x reshaped so that it runs along the given axes of another value, and broadcasts "
             "along the rest.",
      .inputs = {"x", Untyped("like")},
      .attrs = {RequiredAttr("axes", AttrType::kInts)},
      .expand = AlignTo,
      .samples = {"[2]{1,2} [3,2,4] axes=[1] -> [1,2,1]{1,2}"},
      .rejects = {{"[2] [3,2] axes=[0]", "does not cover"}},
  }));
  registry.Add({
      .name = "tensormmul",
      .synonyms = {"tensordot"},
      .doc = "Sums products over pairs of axes. The result has a's other axes and then b's.",
      .inputs = {"a", "b"},
      .attrs = {RequiredAttr("axes_a", AttrType::kInts), RequiredAttr("axes_b", AttrType::kInts)},
      .expand = TensorProduct,
      .samples = {"[2,2]{1,2,3,4} [2]{1,2} axes_a=[0] axes_b=[0] -> [2]{7,10}",
                  "[2,3,4] [4,5,2] axes_a=[2,0] axes_b=[0,2]"},
      .rejects = {{"[2] [3] axes_a=[0] axes_b=[0]", "do not match"}},
  });
  registry.Add(MovingData({
      .name = "space_to_batch_nd",
      .doc = "Pads the axes after the batch, cuts them into blocks, and makes each place in a "
             "block a batch of its own. paddings holds the amounts before and after for each axis.",
      .inputs = {"x", Index("blocks"), Index("paddings")},
      .expand = SpaceToBatch,
      .samples = {"[2,3]{1,2,3,4,5,6} int32[1]{2} int32[1,2]{1,0} -> [4,2]{0,2,0,5,1,3,4,6}",
                  "[1,2,3,2] int32[2]{2,3} int32[2,2]{0,0,1,2}"},
      .rejects = {{"[1,3] int32[1]{2} int32[1,2]{0,0}", "do not divide"}},
  }));
  registry.Add(MovingData({
      .name = "batch_to_space_nd",
      .doc = "Undoes space_to_batch_nd.",
      .inputs = {"x", Index("blocks"), Index("crops")},
      .expand = BatchToSpace,
      .samples = {"[4,2]{0,2,0,5,1,3,4,6} int32[1]{2} int32[1,2]{1,0} -> [2,3]{1,2,3,4,5,6}"},
      .rejects = {{"[3,1] int32[1]{2} int32[1,2]{0,0}", "does not divide"}},
  }));
  registry.Add(MovingData({
      .name = "im2col",
      .doc = "What each tap of a window sees, as [batch, channels, kernel..., places...]. The "
             "window slides as in conv, over padding of the given value.",
      .inputs = {"x"},
      .attrs = WithWindowAttrs({RequiredAttr("kernel_shape", AttrType::kInts), {"value", 0.0}}),
      .expand = ImageToColumns,
      .samples =
          {"[1,1,3]{1,2,3} kernel_shape=[2] pads=[1,0] value=9 -> [1,1,2,3]{9,1,2,1,2,3}",
           "[1,1,2,3]{1,2,3,4,5,6} kernel_shape=[2,1] strides=[1,2] -> [1,1,2,1,1,2]{1,3,4,6}",
           R"([2,2,4,5] kernel_shape=[2,2] dilations=[1,2] auto_pad="SAME_UPPER")"},
  }));
  registry.Add(MovingData({
      .name = "after",
      .doc = "x, once the other inputs have been computed, so that their assertions are checked.",
      .inputs = {"x", Many(Untyped("awaited"))},
      .expand = After,
      .samples = {"[2]{1,2} bool[]{0} int64[2]{0,3} -> [2]{1,2}"},
  }));
}

}  // namespace flatgrad::ops
