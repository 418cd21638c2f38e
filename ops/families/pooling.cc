// Pooling over [batch, channels, 1 to 3 spatial axes], and its partial inverse.
//
// Beneath it are five internal ops on channels-last images that are not empty, which are one
// another's partners, so every order of derivative exists.
#include <algorithm>
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/pooling.h"
#include "ops/support/indexing.h"
#include "ops/support/windows.h"

namespace flatgrad::ops {
namespace {

using primitives::Pooling;
using enum Pooling::Step;

// The internal ops have the names and the parameters of the primitives.
Exprs ApplyStep(const Pooling& step, ExprSpan inputs) {
  return ApplyAll(step.name(), inputs, step.Parameters());
}

// The partner is the step `back`, with the same winners if there are any.
void AddStep(OpRegistry& registry, Pooling::Step step, Pooling::Step back) {
  const auto expand = [step](const Call& call) {
    return Emit(Pooling{step, DecodeWindow(call.attrs())}, call.inputs());
  };
  const auto bp = [step, back](const Backward& b) {
    Exprs inputs = {b.upstream()};
    if (Pooling{back}.takes_winners()) inputs.push_back(step == kMax ? b.output(1) : b[1]);
    return ApplyStep({back, DecodeWindow(b.attrs())}, inputs);
  };
  Op op = {.name = Pooling{step}.name(),
           .doc = "A step of pooling over channels-last images.",
           .inputs = {"x"},
           .attrs = {RequiredAttr("window", AttrType::kInts)},
           .internal = true,
           .expand = Expansion(expand),
           .bp = bp};
  if (Pooling{step}.takes_winners()) op.inputs.push_back(Index("winners"));
  if (step == kMax) op.outputs.push_back(Index("winners"));
  registry.Add(std::move(op));
}

// The dtype of the winners among `pixels` elements like those of x. Refuses if it is too narrow.
DType WinnerType(Expr x, int64_t pixels) {
  const DType dtype = primitives::WinnerDType(x.dtype());
  Require(dtype == kInt64 || pixels <= INT32_MAX, "cannot choose among ", pixels, " elements of ",
          ToString(x), ": the limit is 2^31 - 1, except in float64.");
  return dtype;
}

Exprs WindowMax(Expr x, const Window& window) {
  WinnerType(x, window.inputs());
  return ApplyStep({kMax, window}, {x});
}

Expr WindowSum(Expr x, const Window& window) { return ApplyStep({kSum, window}, {x})[0]; }

std::vector<AttrSpec> WithPoolAttrs(std::vector<AttrSpec> own) {
  own.insert(own.begin(), {RequiredAttr("kernel_shape", AttrType::kInts), {"ceil_mode", false}});
  return WithWindowAttrs(std::move(own));
}

Ints KernelShape(const Call& call) {
  return WindowList(call, "kernel_shape", SpatialRank(call[0]), 1, 0);
}

PaddedWindow PoolWindow(const Call& call) {
  const Expr x = call[0];
  PaddedWindow padded = SlideWindow(call, x, KernelShape(call), call.Bool("ceil_mode"));
  Require(padded.window.inputs() > 0, "x is ", ToString(x), ", whose images have no pixels.");
  return padded;
}

// The result for no images, no channels or no windows, or else nothing.
Expr EmptyResult(Expr x, const Window& window) {
  const TensorType type = ImageType(x.type(), window, &WindowAxis::output, x.dim(1));
  return type.size() == 0 ? ChannelsFirst(Full(x, type, 0)) : Expr();
}

// The same pixels, counted with the first axis as the fastest.
Expr ColumnMajor(Expr pixels, IntSpan sizes) {
  Expr result = ZerosLike(pixels);
  for (size_t axis = sizes.size(); axis-- > 0;) {
    const Expr size = IntConstant(pixels, sizes[axis]);
    result = result * size + Apply("floormod", {pixels, size});
    pixels = Apply("floordiv", {pixels, size});
  }
  return result;
}

// From pixels of one image to positions in the whole of x.
Expr FlatIndices(Expr x, Expr winners, bool column_major) {
  const Expr pixels = Cast(winners, kInt64);
  Shape planes(x.rank(), 1);
  std::copy_n(x.shape().begin(), 2, planes.begin());
  const Expr first = Reshape(Arange(x, x.dim(0) * x.dim(1)), planes) *
                     IntConstant(x, ElementCount(SpatialShape(x)));
  return Where(pixels < 0, pixels,
               first + (column_major ? ColumnMajor(pixels, SpatialShape(x)) : pixels));
}

// Integers are compared as floats that hold them exactly.
constexpr DTypes kMaxTypes = kNumbers & ~Only(kInt64) & ~Only(kUInt64);
Expr AsFloats(Expr x) {
  return IsFloat(x.dtype()) ? x : Cast(x, SizeOf(x.dtype()) < 4 ? kFloat32 : kFloat64);
}

Exprs MaxPool(const Call& call) {
  const Expr x = call[0];
  const Window window = PoolWindow(call).window;
  const int64_t order = call.Int("storage_order");
  Require(order == 0 || order == 1, "storage_order is ", order, ", but must be 0 or 1.");
  if (const Expr empty = EmptyResult(x, window)) return {empty, Cast(empty, kInt64)};
  const Exprs maxima = WindowMax(AsFloats(ChannelsLast(x)), window);
  const Expr y = ChannelsFirst(Cast(maxima[0], x.dtype()));
  if (call.output_count() == 1) return {y};
  return {y, FlatIndices(x, ChannelsFirst(maxima[1]), order == 1)};
}

// How many elements each window averages, as a product of the counts along each axis.
Expr WindowCounts(Expr x, const PaddedWindow& padded, bool counts_pads) {
  const int rank = x.rank() - 2;
  Expr product = Scalar(x, 1);
  for (int i = 0; i < rank; ++i) {
    WindowAxis axis = AxesInUse(padded.window, rank)[i];
    if (counts_pads) axis.input += std::exchange(axis.pad, 0) + padded.end_pads[i];
    if (axis.pad == 0 && axis.TapsInside(axis.output - 1).size() == axis.kernel) {
      product = product * static_cast<double>(axis.kernel);
      continue;
    }
    Shape shape(x.rank(), 1);
    shape[1 + i] = axis.output;
    Tensor counts = Tensor::Uninitialized({x.dtype(), shape});
    for (int64_t position = 0; position < axis.output; ++position) {
      counts.Set(position,
                 static_cast<double>(std::max<int64_t>(axis.TapsInside(position).size(), 1)));
    }
    product = product * Constant(x, counts);
  }
  return product;
}

Expr AveragePool(const Call& call) {
  const Expr x = call[0];
  const PaddedWindow padded = PoolWindow(call);
  if (const Expr empty = EmptyResult(x, padded.window)) return empty;
  const Expr sums = WindowSum(ChannelsLast(x), padded.window);
  const bool counts_pads = call.Bool("count_include_pad");
  if (counts_pads && call.Bool("count_overhang"))
    return ChannelsFirst(sums / static_cast<double>(ElementCount(KernelShape(call))));
  return ChannelsFirst(sums / WindowCounts(x, padded, counts_pads));
}

// The p-norm of the elements that `sum` adds up.
Expr NormOf(const Call& call, Expr x, absl::FunctionRef<Expr(Expr)> sum) {
  const double p = call.Float("p");
  Require(p > 0 && std::isfinite(p), "p is ", p, ", but must be positive and finite.");
  const Expr sums = sum(p == 2 ? Square(x) : Pow(Abs(x), p));
  return Where(Equal(sums, 0), 0, p == 2 ? Sqrt(sums) : Pow(sums, 1 / p));
}

Expr LpPool(const Call& call) {
  const Expr x = call[0];
  const Window window = PoolWindow(call).window;
  if (const Expr empty = EmptyResult(x, window)) return empty;
  return ChannelsFirst(
      NormOf(call, ChannelsLast(x), [&](Expr powers) { return WindowSum(powers, window); }));
}

// The shape of x with one pixel in each image.
Shape GlobalShape(Expr x) {
  Require(x.rank() >= 2, "x is ", ToString(x), ", but must start with [batch, channels].");
  Shape shape = x.shape();
  std::fill(shape.begin() + 2, shape.end(), 1);
  return shape;
}

Expr GlobalAveragePool(Expr x) {
  const Shape shape = GlobalShape(x);
  const Ints axes = Iota(x.rank());
  return Reshape(Mean(x, IntSpan(axes).subspan(2)), shape);
}

Expr GlobalLpPool(const Call& call) {
  const Shape shape = GlobalShape(call[0]);
  return NormOf(call, call[0], [&](Expr powers) { return SumTo(powers, shape); });
}

Expr GlobalMaxPool(Expr x) {
  const Shape shape = GlobalShape(x);
  const int64_t pixels = ElementCount(SpatialShape(x));
  Require(pixels > 0, "x is ", ToString(x), ", whose images have no pixels.");
  if (x.size() == 0) return Reshape(x, shape);
  Window window;
  window.axes.back() = {.input = pixels, .kernel = pixels};
  const Expr lines = Reshape(AsFloats(ChannelsLast(x)), {x.dim(0), pixels, x.dim(1)});
  return Reshape(Cast(WindowMax(lines, window)[0], x.dtype()), shape);
}

// A reduction reads any layout as it is. Only the gradient needs the winners.
Expr FastGlobalMaxPool(Expr x) {
  const Shape shape = GlobalShape(x);
  if (x.size() == 0) return {};
  const Ints axes = Iota(x.rank());
  return Reshape(Max(x, IntSpan(axes).subspan(2)), shape);
}

Expr Unpooled(Expr x, Expr indices, const Shape& shape) {
  const int64_t size = ElementCount(shape);
  if (x.size() == 0 || size == 0) return Full(x, {x.dtype(), shape}, 0);
  const Expr places = CheckedUpTo(indices, size - 1, "index",
                                  ". Give the kernel_shape, strides and pads of the pooling.");
  return Reshape(PlaceOnZeros(size, Reshape(places, {1, 1, -1, 1}), Reshape(x, {1, 1, -1, 1})),
                 shape);
}

Expr MaxUnpool(const Call& call) {
  const Expr x = call[0];
  Require(call[1].shape() == x.shape(), "x is ", ToString(x), " and indices is ", ToString(call[1]),
          ", but they must have one shape.");
  const Window window = TransposedWindow(call, x, KernelShape(call));
  Shape shape = ImageType(x.type(), window, &WindowAxis::input, x.dim(1)).shape;
  std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  if (!call[2]) return Unpooled(x, call[1], shape);
  const Shape wanted = call[2].ReadInts();
  CheckShape(wanted);
  Require(wanted.size() == shape.size(), "output_shape is ", ToString(wanted), ", but x is ",
          ToString(x));
  return Unpooled(x, call[1], wanted);
}

}  // namespace

void AddPoolingOps(OpRegistry& registry) {
  AddStep(registry, kMax, kRoute);
  AddStep(registry, kSum, kSpread);
  AddStep(registry, kPick, kRoute);
  AddStep(registry, kRoute, kPick);
  AddStep(registry, kSpread, kSum);
  registry.Add({
      .name = "max_pool",
      .doc = "The maximum of each window of x [batch, channels, 1 to 3 spatial axes], which slides "
             "as in conv. Padding never wins, and a NaN always does. The first maximum gets the "
             "gradient. `ceil_mode` keeps a last window that only starts inside x. `indices` count "
             "through all of x, the spatial axes in reverse if `storage_order` is 1; a window of "
             "padding alone gives -inf at index -1.",
      .kind = OpKind::kPool,
      .inputs = {"x"},
      .outputs = {"y", "indices"},
      .attrs = WithPoolAttrs({{"storage_order", 0}}),
      .dtypes = kMaxTypes,
      .expand = MaxPool,
      .samples = {"[1,1,5]{1,3,2,0,4} kernel_shape=[2] strides=[2] ceil_mode=true outputs:2 "
                  "-> [1,1,3]{3,2,4} int64[1,1,3]{1,2,4} <- [1,1,5]{0,1,1,0,1}",
                  "[1,1,3]{2,2,2} kernel_shape=[2] kink -> [1,1,2]{2,2} <- [1,1,3]{1,1,0}",
                  "float32[1,1,4]{1,nan,3,-inf} kernel_shape=[2] pads=[0,1] kink "
                  "-> float32[1,1,4]{nan,nan,3,-inf}",
                  "[1,2,2,2]{1,4,2,3,5,6,8,7} kernel_shape=[2] storage_order=1 outputs:2 "
                  "-> [1,2,1,1]{4,8} int64[1,2,1,1]{2,5}",
                  "[2,3,5,4] kernel_shape=[3,2] strides=[2,1] pads=[1,0,1,1]",
                  "[1,2,3,4,3] kernel_shape=[2] dilations=[1,2,1] auto_pad=\"SAME_LOWER\"",
                  "[0,2,4] kernel_shape=[2]"},
      .rejects = {{"[1,1,2] kernel_shape=[3]", "the window spans 3 elements"},
                  {"[1,1,4,4] kernel_shape=[2,2,2]", "must have 2 numbers"},
                  {"[1,1,4] kernel_shape=[2] storage_order=2", "must be 0 or 1"}},
  });
  registry.Add({
      .name = "average_pool",
      .doc = "The mean of each window, which slides as in max_pool. Padding counts as zeros if "
             "`count_include_pad`; what `ceil_mode` adds beyond it counts only if "
             "`count_overhang` is set too. A window of padding alone gives 0.",
      .kind = OpKind::kPool,
      .inputs = {"x"},
      .attrs = WithPoolAttrs({{"count_include_pad", false}, {"count_overhang", false}}),
      .expand = AveragePool,
      .samples = {"[1,1,3]{2,4,8} kernel_shape=[2] pads=[1] -> [1,1,4]{2,3,6,8} "
                  "<- [1,1,3]{1.5,1,1.5}",
                  "[1,1,3]{2,4,8} kernel_shape=[2] pads=[1] count_include_pad=true "
                  "-> [1,1,4]{1,3,6,4}",
                  "[1,1,4]{1,2,3,5} kernel_shape=[3] strides=[3] ceil_mode=true "
                  "count_include_pad=true -> [1,1,2]{2,5}",
                  "[1,1,4]{1,2,3,6} kernel_shape=[3] strides=[3] ceil_mode=true "
                  "count_include_pad=true count_overhang=true -> [1,1,2]{2,2}",
                  "[2,3,5,4] kernel_shape=[3,2] strides=[2,1] pads=[1,0,1,1]",
                  "[1,2,3,4,3] kernel_shape=[2] dilations=[1,2,1]", "[2,0,4] kernel_shape=[2]"},
      .rejects = {{"[1,1,0] kernel_shape=[1] pads=[1]", "have no pixels"}},
  });
  registry.Add({
      .name = "lp_pool",
      .doc = "The p-norm of each window, which slides as in max_pool. A window of zeros passes no "
             "gradient.",
      .inputs = {"x"},
      .attrs = WithPoolAttrs({{"p", 2.0}}),
      .expand = LpPool,
      .samples = {"[1,1,4]{3,-4,0,0} kernel_shape=[2] strides=[2] kink -> [1,1,2]{5,0} "
                  "<- [1,1,4]{0.6,-0.8,0,0}",
                  "[1,1,3]{1,-2,3} kernel_shape=[2] p=1 -> [1,1,2]{3,5}",
                  "[2,2,4,3]~0.5..2 kernel_shape=[2] p=3 pads=[1]"},
      .rejects = {{"[1,1,4] kernel_shape=[2] p=0", "must be positive"}},
  });
  registry.Add({
      .name = "global_average_pool",
      .doc = "The mean over all axes after [batch, channels], which stay with size 1.",
      .kind = OpKind::kPool,
      .inputs = {"x"},
      .expand = GlobalAveragePool,
      .samples = {"[1,2,2]{1,3,4,8} -> [1,2,1]{2,6}", "[2,3,4,5]"},
      .rejects = {{"[3]", "must start with [batch, channels]"}},
  });
  registry.Add({
      .name = "global_lp_pool",
      .doc = "lp_pool over all axes after [batch, channels], which stay with size 1.",
      .inputs = {"x"},
      .attrs = {{"p", 2.0}},
      .expand = GlobalLpPool,
      .samples = {"[1,2,2]{3,-4,6,8} -> [1,2,1]{5,10}", "[2,1,3,2]~0.5..2 p=3"},
  });
  registry.Add({
      .name = "global_max_pool",
      .doc = "The maximum over all axes after [batch, channels], which stay with size 1. A NaN "
             "wins, and the first maximum gets the gradient.",
      .kind = OpKind::kPool,
      .inputs = {"x"},
      .dtypes = kMaxTypes,
      .expand = GlobalMaxPool,
      .fast = FastGlobalMaxPool,
      .samples = {"[1,2,2]{1,3,4,4} kink -> [1,2,1]{3,4} <- [1,2,2]{0,1,1,0}", "[2,3,2,3]"},
      .rejects = {{"[1,2,0]", "have no pixels"}},
  });
  registry.Add({
      .name = "max_unpool",
      .doc = "Puts x at the `indices` that max_pool gave, among zeros in `output_shape`, or else "
             "in the smallest shape that pools to that of x. Of equal indices the last is kept, "
             "and gets the gradient.",
      .inputs = {"x", Index("indices"), Optional(Index("output_shape"))},
      .attrs = WithWindowAttrs({RequiredAttr("kernel_shape", AttrType::kInts)}),
      .expand = MaxUnpool,
      .samples = {"[1,1,2]{5,7} int64[1,1,2]{1,2} kernel_shape=[2] strides=[2] "
                  "-> [1,1,4]{0,5,7,0}",
                  "[1,1,2]{5,7} int64[1,1,2]{1,1} kernel_shape=[2] -> [1,1,3]{0,7,0} "
                  "<- [1,1,2]{0,1}",
                  "[1,1,1,1]{5} int64[1,1,1,1]{3} int64[4]{1,1,2,3} kernel_shape=[2] "
                  "-> [1,1,2,3]{0,0,0,5,0,0}"},
      .rejects = {{"[1,1,2] int64[1,1,2]{0,9} kernel_shape=[2]", "index 9 is out of range, 0 to 2"},
                  {"[1,1,2] int64[2]{0,1} kernel_shape=[2]", "must have one shape"}},
  });
}

}  // namespace flatgrad::ops
