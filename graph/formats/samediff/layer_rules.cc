// Products, convolutions, pooling, norms, resizing and recurrence. Our ops take ONNX's layouts, so
// libnd4j's others become transposes, which are views.
#include "flatgrad/graph/formats/samediff/rules.h"

namespace flatgrad::samediff {
namespace {

using enum Partner;

Value Product(Value a, Value b, bool transpose_a, bool transpose_b) {
  Attrs attrs;
  if (transpose_a) attrs.Set("transpose_a", true);
  if (transpose_b) attrs.Set("transpose_b", true);
  return Apply("matmul", {a, b}, std::move(attrs));
}

// The arguments transpose a, b and the result.
Value MatMul(Translation& t) {
  if (t.Real(1, 0) != 0) Unsupported("with beta");
  const bool transpose_a = t.Int(0, 0) != 0;
  const bool transpose_b = t.Int(1, 0) != 0;
  const Value y = t.Int(2, 0) != 0 ? Product(t[1], t[0], !transpose_b, !transpose_a)
                                   : Product(t[0], t[1], transpose_a, transpose_b);
  return t.Real(0, 1) == 1 ? y : t.Real(0) * y;
}

// The arguments are two lists of axes, each after its length.
Value TensorProduct(Translation& t) {
  const size_t count = t.Mode(0, kMaxRank);
  return Apply("tensormmul", t.Inputs(2),
               {{"axes_a", t.IntList(1, count)},
                {"axes_b", t.IntList(count + 2, t.Mode(count + 1, kMaxRank))}});
}

// Versions of libnd4j disagree on what its arguments transpose.
Value Dense(Translation& t) {
  for (size_t index = 0; index < 3; ++index) t.Mode(index, 1, 0);
  return Product(t[0], t[1], false, false) + t[2];
}

Value BiasAdd(Translation& t) { return t[0] + AlignTo(t[1], t[0], {t.Bool(0) ? 1 : -1}); }

Value Softmax(Translation& t, absl::string_view op) {
  t.IgnoreOtherInputs();  // The backward op may also be handed the forward result.
  return Apply(op, {t[0]}, {{"axis", t.Int(0, -1)}});
}

// Queries, keys and values are [batch, (heads), features, steps], and the mask [batch, key steps].
Values Attention(Translation& t) {
  Value scores = Product(t[1], t[0], true, false);
  if (t.Int(0) != 0) {
    const Value features = Apply("shape_of", {t[1]}, {{"start", -2}, {"end", -1}});
    scores = scores / Apply("sqrt", {CastLike(features, scores)});
  }
  if (t.Has(3)) scores = scores + 1e9 * (AlignTo(CastLike(t[3], scores), scores, {0, -2}) + -1);
  const Value weights = Apply("softmax", {scores}, {{"axis", -2}});
  const Value y = Product(t[2], weights, false, false);
  return t.Int(1, 0) != 0 ? Values{y, weights} : Values{y};
}

// From [batch, spatial..., channels] to [batch, channels, spatial...].
Ints ChannelsFirst(int axes) {
  Ints permutation = Iota(axes + 1);
  permutation.insert(permutation.begin() + 1, axes + 1);
  return permutation;
}

// The arguments of a sliding window: kernel, strides, pads and dilations for each axis, then the
// padding mode. The one at `layout_index` says whether channels come last.
class Window {
 public:
  Window(Translation& t, int axes, size_t layout_index)
      : axes_(axes), channels_last_(t.Mode(layout_index, 2, 0) == 1) {
    const Ints dilations = t.IntList(3 * axes, axes);
    attrs_ = {{"strides", t.IntList(axes, axes)}, {"dilations", dilations}};
    const int64_t mode = t.Mode(4 * axes, axes == 1 ? 3 : 2);
    if (mode == 1) {
      attrs_.Set("auto_pad", "SAME_UPPER");
      return;
    }
    Ints pads = t.IntList(2 * axes, axes);
    for (int axis = 0; axis < axes; ++axis) pads.push_back(t.Int(2 * axes + axis));
    constexpr int64_t kLimit = 1 << 30;
    if (mode == 2) pads = {(t.Mode(0, kLimit) - 1) * t.Mode(3, kLimit), 0};  // Causal.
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
Ints FilterOrder(const Translation& t, int axes) {
  const int64_t layout = t.Mode(4 * axes + 2, 3, 0);
  if (layout > 0) return layout == 1 ? Iota(axes + 2) : ChannelsFirst(axes);
  Ints permutation = Iota(axes);
  permutation.insert(permutation.begin(), {axes + 1, axes});
  return permutation;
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

// The factors, and then whether channels come first.
template <int kAxes>
Value Upsampling(Translation& t) {
  std::vector<double> scales(kAxes + 2, 1);
  const int first = t.Mode(kAxes, 2, 0) == 1 ? 2 : 1;
  for (int axis = 0; axis < kAxes; ++axis) scales[first + axis] = static_cast<double>(t.Int(axis));
  return Apply("upsample", {t[0]}, {{"scales", scales}});
}

// Images have their channels last. The flags align the corners, or the centres of pixels.
Value ResizeImages(Translation& t, bool linear) {
  const char* const centres = linear ? "half_pixel" : "tf_half_pixel_for_nn";
  const char* const mapping = t.Bool(0) ? "align_corners" : t.Bool(1) ? centres : "asymmetric";
  return Apply("resize", {t.Data(0), Value(), Value(), t.ListFrom(1)},
               {{"mode", linear ? "linear" : "nearest"},
                {"coordinate_transformation_mode", mapping},
                {"nearest_mode", t.Bool(0) ? "round_prefer_ceil" : "floor"},
                {"axes", Ints{-3, -2}}});
}

// x, mean and variance, then a scale and an offset if the first two arguments announce them.
Value BatchNorm(Translation& t) {
  if (t.IntsFrom(2).size() > 1) Unsupported("over several axes");
  size_t next = 3;
  const Value scale = t.Int(0) != 0 ? t[next++] : Value();
  const Value offset = t.Int(1) != 0 ? t[next] : Value();
  return Apply("batch_norm", {t[0], scale, offset, t[1], t[2]},
               {{"axis", t.Int(2, -1)}, {"epsilon", t.Real(0)}});
}

// Its radius counts to either side, and its alpha is not divided by the window's size.
Value LocalResponse(Translation& t) {
  const int64_t size = 2 * t.Mode(0, 1 << 30) + 1;
  return Apply("lrn", {t[0]},
               {{"size", size},
                {"bias", t.Real(0)},
                {"alpha", t.Real(1) * static_cast<double>(size)},
                {"beta", t.Real(2)},
                {"axis", -1}});
}

// Those of the gates, the candidate and the output, with the reals that follow the clip.
Attrs LstmActivations(const Translation& t, int directions) {
  constexpr std::pair<const char*, int> kActivations[] = {
      {"tanh", 0},       {"relu", 0},        {"sigmoid", 0},
      {"affine", 2},     {"leakyrelu", 1},   {"thresholdedrelu", 1},
      {"scaledtanh", 2}, {"hardsigmoid", 0}, {"elu", 1},
      {"softsign", 0},   {"softplus", 0}};
  constexpr int64_t kHardSigmoid = 7;
  std::vector<std::string> names;
  std::vector<double> settings[2];
  for (int direction = 0; direction < directions; ++direction) {
    size_t next = 1;
    for (const size_t index : {2, 3, 4}) {
      const auto [name, count] = kActivations[t.Mode(index, std::size(kActivations))];
      names.emplace_back(name);
      for (int i = 0; i < count; ++i) settings[i].push_back(t.Real(next++));
      if (t.Int(index) != kHardSigmoid) continue;
      settings[0].push_back(0.2);
      settings[1].push_back(0.5);
    }
  }
  return {
      {"activations", names}, {"activation_alpha", settings[0]}, {"activation_beta", settings[1]}};
}

// Reorders the equal blocks along the last axis.
Value Regrouped(Value x, IntSpan order) {
  if (!x) return x;
  const Values blocks = x.translation->ApplyAll("split", {x}, {{"axis", -1}}, order.size());
  Values pieces;
  for (const int64_t block : order) pieces.push_back(blocks[block]);
  return Concat(pieces, -1);
}

enum Direction : uint8_t { kForward, kBackward, kSummed, kJoined, kStacked, kDirectionCount };

// From our [steps, directions, batch, hidden].
Value LstmSequence(Value y, int64_t direction, int64_t layout) {
  if (direction == kStacked) return y;
  if (direction == kJoined) {
    y = Apply("reshape", {Transpose(y, {0, 2, 1, 3})},
              {{"shape", Ints{0, 0, -1}}, {"zero_copies", true}});
  } else {
    y = Apply(direction == kSummed ? "reduce_sum" : "squeeze", {y}, {{"axes", 1}});
  }
  return layout == 0 ? y : Transpose(y, layout == 1 ? Ints{1, 0, 2} : Ints{1, 2, 0});
}

// The first five flags announce inputs, and the last three choose outputs. Gates go from the order
// i, f, c, o to our i, o, f, c.
Values Lstm(Translation& t) {
  const int64_t layout = t.Mode(0, 4);
  const int64_t direction = t.Mode(1, kDirectionCount);
  const bool both = direction >= kSummed;
  if ((layout == 3) != (direction == kStacked))
    Unsupported("with layout ", layout, " in direction ", direction);
  if (direction == kBackward && t.Bool(1)) Unsupported("backward with sequence lengths");
  if (t.Real(0, 0) != 0) Unsupported("with cell clipping");
  size_t next = 3;
  const auto announced = [&](size_t flag) { return t.Bool(flag) ? t[next++] : Value(); };
  const auto stacked = [&](Value x) {
    return x && !both ? Apply("expand_dims", {x}, {{"axes", 0}}) : x;
  };
  const auto gates = [&](Value x) { return Regrouped(stacked(x), {0, 3, 1, 2}); };
  const Value bias = gates(announced(0));
  const Value lengths = announced(1);
  const Value initial_h = stacked(announced(2));
  const Value initial_c = stacked(announced(3));
  const Value peepholes = Regrouped(stacked(announced(4)), {0, 2, 1});
  Attrs attrs = LstmActivations(t, both ? 2 : 1);
  attrs.Set("direction", both ? "bidirectional" : direction == kForward ? "forward" : "reverse");
  const Values results =
      t.ApplyAll("lstm",
                 {Transpose(t[0], layout == 1   ? Ints{1, 0, 2}
                                  : layout == 2 ? Ints{2, 0, 1}
                                                : Iota(3)),
                  Transpose(gates(t[1]), {0, 2, 1}), Transpose(gates(t[2]), {0, 2, 1}),
                  bias ? Concat({bias, Apply("zeros_like", {bias})}, -1) : bias,
                  lengths ? Cast(lengths, kInt64) : lengths, initial_h, initial_c, peepholes},
                 std::move(attrs), 3);
  Values outputs;
  if (t.Bool(5)) outputs.push_back(LstmSequence(results[0], direction, layout));
  for (const size_t state : {1, 2}) {
    if (!t.Bool(5 + state)) continue;
    outputs.push_back(both ? results[state] : Apply("squeeze", {results[state]}, {{"axes", 0}}));
  }
  return outputs;
}

constexpr CustomRule kCustom[] = {
    {"matmul mmul mMul gemm gemv dot", MatMul, kLast},
    {"tensormmul tensordot", TensorProduct, kLast},
    {"matrix_determinant", "matrix_determinant"},
    {"xw_plus_b", Dense, kLast},
    {"relu_layer", +[](Translation& t) { return Apply("relu", {Dense(t)}); }},
    {"biasadd bias_add", BiasAdd, kLast},
    {"softmax", +[](Translation& t) { return Softmax(t, "softmax"); }, kSecond},
    {"log_softmax", +[](Translation& t) { return Softmax(t, "log_softmax"); }, kSecond},
    {"dot_product_attention", Attention},
    {"conv1d", Convolution<1>, kLast},
    {"conv2d", Convolution<2>, kLast},
    {"conv3dnew", Convolution<3>, kLast},
    {"deconv2d", Convolution<2, true>, kLast},
    {"deconv3d", Convolution<3, true>, kLast},
    {"depthwise_conv2d", Depthwise, kLast},
    {"sconv2d", Separable, kSecond},
    {"maxpool2d maxpool MaxPool MaxPool2D", MaxPool<2>, kLast},
    {"maxpool3dnew", MaxPool<3>, kLast},
    {"avgpool2d avgpool AvgPool AvgPool2D", AveragePool<2>, kLast},
    {"avgpool3dnew", AveragePool<3>, kLast},
    {"pnormpool2d pnormpool",
     +[](Translation& t) {
       return Pool(t, 2, "lp_pool", {{"p", t.Int(9)}});
     },
     kLast},
    {"upsampling2d upsampling", Upsampling<2>},
    {"upsampling3d", Upsampling<3>},
    {"resize_bilinear", +[](Translation& t) { return ResizeImages(t, /*linear=*/true); }},
    {"resize_nearest_neighbor", +[](Translation& t) { return ResizeImages(t, /*linear=*/false); }},
    {"batchnorm", BatchNorm},
    {"lrn", LocalResponse, kLast},
    {"lstmLayer", Lstm, kEachOutput},
};

}  // namespace

absl::Span<const CustomRule> LayerRules() { return kCustom; }

}  // namespace flatgrad::samediff
