// Convolutions, pooling and other ops on images. Our ops take ONNX's layouts, so libnd4j's others
// become transposes, which are views.
#include <limits>

#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// From [batch, spatial..., channels] to [batch, channels, spatial...].
Ints ChannelsFirst(int axes) {
  Ints permutation = Iota(axes + 1);
  permutation.insert(permutation.begin() + 1, axes + 1);
  return permutation;
}

// Of a conv1d. A kernel size of 0 or less stands for the first size of the filters.
int64_t CausalPadding(Translation& t) {
  constexpr int64_t kLimit = 1 << 30;
  if (t.Int(0) > 0) return (t.Mode(0, kLimit) - 1) * t.Mode(3, kLimit);
  const Shape& filters = t.Stored(1).shape();
  if (filters.size() != 3 || filters[0] > kLimit) Unsupported("with filters ", ToString(filters));
  return (filters[0] - 1) * t.Mode(3, kLimit);
}

// The arguments of a sliding window: kernel, strides, pads and dilations for each axis, then the
// padding mode. The one at `layout_index` says whether channels come last.
class Window {
 public:
  Window(Translation& t, int axes, size_t layout_index)
      : axes_(axes), channels_last_(t.Flag(layout_index)) {
    const Ints dilations = t.IntList(3 * axes, axes);
    attrs_ = {{"strides", t.IntList(axes, axes)}, {"dilations", dilations}};
    const int64_t mode = t.Mode(4 * axes, axes == 1 ? 3 : 2);
    if (mode == 1) {
      attrs_.Set("auto_pad", "SAME_UPPER");
      return;
    }
    Ints pads = t.IntList(2 * axes, axes);
    for (int axis = 0; axis < axes; ++axis) pads.push_back(t.Int(2 * axes + axis));
    if (mode == 2) pads = {CausalPadding(t), 0};
    attrs_.Set("pads", pads);
  }

  Value Enter(Value x) const { return channels_last_ ? Transpose(x, ChannelsFirst(axes_)) : x; }
  Value Leave(Value y) const {
    return channels_last_ ? Transpose(y, InversePermutation(ChannelsFirst(axes_))) : y;
  }
  Attrs With(const Attrs& more) const {
    Attrs attrs = attrs_;
    for (const auto& [name, value] : more) attrs.Set(name, value);
    return attrs;
  }

 private:
  int axes_;
  bool channels_last_;
  Attrs attrs_;
};

// To [out, in, kernel...] from layout 0, [kernel..., in, out]; 1, that itself; or 2, [out,
// kernel..., in].
Ints FilterOrder(int axes, int64_t layout) {
  if (layout > 0) return layout == 1 ? Iota(axes + 2) : ChannelsFirst(axes);
  Ints permutation = Iota(axes);
  permutation.insert(permutation.begin(), {axes + 1, axes});
  return permutation;
}

Ints FilterOrder(const Translation& t, int axes) {
  return FilterOrder(axes, t.Mode(4 * axes + 2, 3, 0));
}

Value Bias(Translation& t, size_t input) {
  return t.Has(input) ? Reshape(t[input], {-1}) : Value();
}

template <int kAxes, bool kTransposed = false>
Value Convolution(Translation& t) {
  if (kAxes == 1) t.Int(5);  // With fewer arguments it may be the older form, without a dilation.
  const Window window(t, kAxes, 4 * kAxes + 1);
  return window.Leave(Apply(
      kTransposed ? "conv_transpose" : "conv",
      {window.Enter(t[0]), Transpose(t[1], FilterOrder(t, kAxes)), Bias(t, 2)}, window.With({})));
}

// The arguments are whether channels come last, and the filters' layout.
Value Pointwise(Translation& t) {
  const Value y = Apply("conv", {t.Flag(0) ? Transpose(t[0], ChannelsFirst(2)) : t[0],
                                 Transpose(t[1], FilterOrder(2, t.Mode(1, 3, 0))), Bias(t, 2)});
  return t.Flag(0) ? Transpose(y, {0, 2, 3, 1}) : y;
}

// TensorFlow's transposed convolution: the gradient for an input of a given shape.
template <int kAxes>
Value InputGradient(Translation& t) {
  const Window window(t, kAxes, 4 * kAxes + 1);
  const Value input = window.Enter(Apply("fill", {t[0], Like(t[2], 0)}));
  const Values operands = {input, Transpose(t[1], FilterOrder(t, kAxes)), window.Enter(t[2])};
  return window.Leave(t.ApplyAll("conv_bp", operands, window.With({}), 2)[0]);
}

// Each channel has its own filters, which take the place of `out` in the layout.
Value DepthwisePass(Translation& t, const Window& window, Value bias) {
  if (t.Stored(1).rank() != 4) Unsupported("with weights of rank ", t.Stored(1).rank());
  Ints order = FilterOrder(t, 2);
  std::swap(order[0], order[1]);
  const Shape shape = Permuted(t.Stored(1).shape(), order);
  const Value filters =
      Reshape(Transpose(t[1], order), {shape[0] * shape[1], 1, shape[2], shape[3]});
  return Apply("conv", {window.Enter(t[0]), filters, bias}, window.With({{"group", shape[0]}}));
}

Value Depthwise(Translation& t) {
  const Window window(t, 2, 9);
  return window.Leave(DepthwisePass(t, window, Bias(t, 2)));
}

// A third input is the pointwise filters if it has four axes, and else the bias.
Value Separable(Translation& t) {
  if (!t.Has(2) || (!t.Has(3) && t.Stored(2).rank() != 4)) return Depthwise(t);
  const Window window(t, 2, 9);
  const Value spread = DepthwisePass(t, window, Value());
  return window.Leave(Apply("conv", {spread, Transpose(t[2], FilterOrder(t, 2)), Bias(t, 3)}));
}

Value Pool(Translation& t, int axes, absl::string_view op, Attrs attrs = {}) {
  const Window window(t, axes, 4 * axes + 2);
  attrs.Set("kernel_shape", t.IntList(0, axes));
  return window.Leave(Apply(op, {window.Enter(t[0])}, window.With(attrs)));
}
template <int kAxes>
Value MaxPool(Translation& t) {
  return Pool(t, kAxes, "max_pool");
}
template <int kAxes>
Value AveragePool(Translation& t) {
  return Pool(t, kAxes, "average_pool", {{"count_include_pad", t.Mode(4 * kAxes + 1, 2, 0) == 1}});
}

// Also gives where each maximum lies among the elements of its image, as TensorFlow does.
Values MaxPoolWithPlaces(Translation& t) {
  const Window window(t, 2, 10);
  const Values found = t.ApplyAll("max_pool", {window.Enter(t[0])},
                                  window.With({{"kernel_shape", t.IntList(0, 2)}}), 2);
  const Value image = Apply("reduce_prod", {Apply("shape_of", {t[0]}, {{"start", 1}})});
  const Value places = ReshapeLike(Apply("floormod", {Arange(Apply("size", {t[0]})), image}), t[0]);
  return {window.Leave(found[0]),
          window.Leave(Apply("gather", {AsList(window.Enter(places)), found[1]}))};
}

Value NormPool(Translation& t) { return Pool(t, 2, "lp_pool", {{"p", t.Int(9)}}); }

// The factors, and then whether channels come first.
template <int kAxes>
Value Upsampling(Translation& t) {
  std::vector<double> scales(kAxes + 2, 1);
  const int first = t.Flag(kAxes) ? 2 : 1;
  for (int axis = 0; axis < kAxes; ++axis) scales[first + axis] = static_cast<double>(t.Int(axis));
  return Apply("upsample", {t[0]}, {{"scales", scales}});
}

// Sums each block of the upstream gradient, whose factors follow from the two shapes.
Value UpsamplingGradient(Translation& t, int axes) {
  const Value sizes = Apply("stack", {ShapeOf(t[0]), ShapeOf(t[1]) / ShapeOf(t[0])}, {{"axis", 1}});
  Ints blocks = Iota(axes + 2);
  for (int64_t& axis : blocks) axis = 2 * axis + 1;
  return Apply("reduce_sum", {Apply("reshape", {t[1], Reshape(sizes, {-1})})}, {{"axes", blocks}});
}

Value ImageToColumns(Translation& t) {
  const Window window(t, 2, t.arguments().integers.size());
  return Apply("im2col", {t[0]},
               window.With({{"kernel_shape", t.IntList(0, 2)}, {"value", t.Real(0, 0)}}));
}

// The arguments are strides, pads, the image's sizes and dilations.
Value ColumnsToImage(Translation& t) {
  const Value sizes =
      Concat({Apply("reduce_prod", {Apply("shape_of", {t[0]}, {{"start", 1}, {"end", 4}})},
                    {{"keep_dims", true}}),
              t.IntsConstant({-1})},
             0);
  const Value columns = Apply("reshape", {t[0], Concat({AsList(SizeAt(t[0], 0)), sizes}, 0)});
  return Apply("col2im",
               {columns, t.IntsConstant(t.IntList(4, 2)),
                Apply("shape_of", {t[0]}, {{"start", 2}, {"end", 4}})},
               {{"strides", t.IntList(0, 2)},
                {"pads", Ints{t.Int(2), t.Int(3), t.Int(2), t.Int(3)}},
                {"dilations", t.IntList(6, 2)}});
}

// From [batch, height, width, channels] to [batch, height, width, kernel..., channels], padded with
// -inf.
Value Patches(Value x, Ints kernel, Ints strides, Ints dilations, bool same) {
  const Value patches = Apply("im2col", {Transpose(x, ChannelsFirst(2))},
                              {{"kernel_shape", std::move(kernel)},
                               {"strides", std::move(strides)},
                               {"dilations", std::move(dilations)},
                               {"auto_pad", same ? "SAME_UPPER" : "VALID"},
                               {"value", -std::numeric_limits<double>::infinity()}});
  return Transpose(patches, {0, 4, 5, 2, 3, 1});
}

// The maximum of x + w over each window. Rates and strides have an entry for each of four axes.
Value Dilation(Translation& t) {
  const Shape& weights = t.Stored(1).shape();
  const Ints rates = t.Has(2) ? t.StoredInts(2) : t.IntList(1, 4);
  const Ints strides = t.Has(2) ? t.StoredInts(3) : t.IntList(5, 4);
  if (weights.size() != 3 || rates.size() != 4 || strides.size() != 4)
    Unsupported("of other ranks");
  const Value patches = Patches(t[0], {weights[0], weights[1]}, {strides[1], strides[2]},
                                {rates[1], rates[2]}, t.Int(0) == 1);
  return Apply("reduce_max", {patches + t[1]}, {{"axes", Ints{3, 4}}});
}

constexpr CustomRule kCustom[] = {
    {"conv1d", Convolution<1>, kLast},
    {"conv2d", Convolution<2>, kLast},
    {"conv3dnew", Convolution<3>, kLast},
    {"deconv2d", Convolution<2, true>, kLast},
    {"deconv3d", Convolution<3, true>, kLast},
    {"deconv2d_tf conv2d_input_bp", InputGradient<2>},
    {"deconv3d_tf", InputGradient<3>},
    {"pointwise_conv2d", Pointwise},
    {"depthwise_conv2d", Depthwise, kLast},
    {"sconv2d", Separable, kSecond},
    {"maxpool2d maxpool MaxPool MaxPool2D", MaxPool<2>, kLast},
    {"max_pool_with_argmax", MaxPoolWithPlaces},
    {"maxpool3dnew", MaxPool<3>, kLast},
    {"avgpool2d avgpool AvgPool AvgPool2D", AveragePool<2>, kLast},
    {"avgpool3dnew", AveragePool<3>, kLast},
    {"pnormpool2d pnormpool", NormPool, kLast},
    {"upsampling2d upsampling", Upsampling<2>},
    {"upsampling3d", Upsampling<3>},
    {"upsampling2d_bp", +[](Translation& t) { return UpsamplingGradient(t, 2); }},
    {"upsampling3d_bp", +[](Translation& t) { return UpsamplingGradient(t, 3); }},
    {"im2col", ImageToColumns, kLast},
    {"col2im", ColumnsToImage},
    {"dilation2d", Dilation},
};

}  // namespace

RuleTable WindowRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
