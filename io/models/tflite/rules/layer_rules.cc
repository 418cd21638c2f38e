// Convolutions, pools, products, resizes and norms.
//
// Our ops on pictures have the channels first, and their kernels have them last. So the transposes
// around each op are views that cancel, and move no data.
#include "io/files/raw_tensor.h"
#include "io/models/tflite/rules/operation.h"

namespace flatgrad::importers::tflite {
namespace {

using namespace schema;  // NOLINT(*using-namespace): the generated tables.

Value ChannelsFirst(Value x, size_t spatial_rank = 2) {
  return Transpose(x, spatial_rank == 2 ? Ints{0, 3, 1, 2} : Ints{0, 4, 1, 2, 3});
}
Value ChannelsLast(Value x, size_t spatial_rank = 2) {
  return Transpose(x, spatial_rank == 2 ? Ints{0, 2, 3, 1} : Ints{0, 2, 3, 4, 1});
}

Value Optional(const Operation& node, size_t input) {
  return node.Has(input) ? node[input] : Value();
}

// What the options of all ops with windows say.
struct Window {
  Padding padding;
  Ints strides;
  Activation activation;
  Attrs attrs;

  // `operands` are those after x.
  Value Slide(const char* op, Value x, Values operands = {}) {
    if (padding != Padding::Same && padding != Padding::Valid) Unsupported("this padding");
    attrs.Set("auto_pad", padding == Padding::Same ? "SAME_UPPER" : "VALID");
    attrs.Set("strides", strides);
    operands.insert(operands.begin(), ChannelsFirst(x, strides.size()));
    return Activated(ChannelsLast(Apply(op, operands, attrs), strides.size()), activation);
  }
};

Window WindowOf(const auto& options, Attrs attrs = {}) {
  return {
      options.padding, {options.stride_h, options.stride_w}, options.activation, std::move(attrs)};
}

Window WindowOf(const Conv3DT& options) {
  return {options.padding,
          {options.stride_d, options.stride_h, options.stride_w},
          options.activation,
          {{"dilations", Ints{options.dilation_d, options.dilation_h, options.dilation_w}}}};
}

// `order` brings the weights into our layout.
Value Convolve(Operation& node, const auto& options, Ints order, int64_t groups) {
  return WindowOf(options, {{"dilations", Ints{options.dilation_h, options.dilation_w}},
                            {"group", std::max<int64_t>(groups, 1)}})
      .Slide("conv", node[0], {Transpose(node[1], std::move(order)), Optional(node, 2)});
}

Value Conv2D(Operation& node) {
  const int64_t groups = node.StatedSize(0, 3) / std::max<int64_t>(node.StatedSize(1, 3), 1);
  return Convolve(node, node.Options<ConvT>(), {0, 3, 1, 2}, groups);
}

Value DepthwiseConv(Operation& node) {
  const auto& options = node.Options<DepthwiseT>();
  const int64_t channels = node.StatedSize(0, 3);
  return Convolve(
      node, options, {3, 0, 1, 2},
      channels > 0 ? channels : node.StatedSize(1, 3) / std::max(options.multiplier, 1));
}

Value Conv3(Operation& node) {
  return WindowOf(node.Options<Conv3DT>())
      .Slide("conv", node[0], {Transpose(node[1], {4, 3, 0, 1, 2}), Optional(node, 2)});
}

Value ConvTransposed(Operation& node, Window window, Ints order) {
  const Value sizes = Apply("slice", {node[0]}, {{"starts", 1}, {"ends", -1}});
  return window.Slide("conv_transpose", node[2],
                      {Transpose(node[1], std::move(order)), Optional(node, 3), sizes});
}

// MediaPipe's. Its options are three int32: 1 for SAME or 2 for VALID, and the two strides.
Value ConvTransposedWithBias(Operation& node) {
  const std::vector<uint8_t>& bytes = node.source.custom_options;
  const auto option = [&](size_t index) {
    return ScalarAt<int32_t>({reinterpret_cast<const char*>(bytes.data()), bytes.size()},
                             4 * index);
  };
  return Window{
      option(0) == 1 ? Padding::Same : Padding::Valid, {option(2), option(1)}, Activation::None}
      .Slide("conv_transpose", node[0], {Transpose(node[1], {3, 0, 1, 2}), Optional(node, 2)});
}

Window PoolOf(const Operation& node) {
  const auto& options = node.Options<PoolT>();
  return WindowOf(options, {{"kernel_shape", Ints{options.height, options.width}}});
}

template <Word kOp>
Value Pooled(Operation& node) {
  return PoolOf(node).Slide(kOp.text, node[0]);
}

// The root of the mean square, as a ratio of norms, whose gradient is finite at 0.
Value L2Pool(Operation& node) {
  Window window = PoolOf(node);
  const Activation activation = std::exchange(window.activation, Activation::None);
  return Activated(
      window.Slide("lp_pool", node[0]) / window.Slide("lp_pool", Apply("ones_like", {node[0]})),
      activation);
}

Value Dense(Operation& node) {
  const auto& options = node.Options<FullyConnectedT>();
  if (options.weights_format != 0) Unsupported("shuffled weights");
  if (!options.quantization_spec.empty()) Unsupported("a quantisation of its own");
  Value x = node[0];
  if (const int64_t width = node.StatedSize(1, 1); !options.keeps_axes) {
    x = width > 0
            ? Reshape(x, {-1, width})
            : Apply("reshape", {x, Apply("stack", {node.IntConstant(-1), SizeAt(node[1], 1)})});
  }
  return Activated(Apply("gemm", {x, node[1], Optional(node, 2)}, {{"transpose_b", true}}),
                   options.activation);
}

Value Interpolated(Operation& node) {
  const auto& options = node.Options<BilinearT>();
  const Value y = Apply(
      "resize_bilinear", node.Operands(2),
      {{"align_corners", options.aligns_corners}, {"half_pixel_center", options.has_half_pixels}});
  const bool is_whole = IsInteger(DTypeOf(node.Result())) && !IsQuantized(node.Result());
  return is_whole ? node.AsResult(Apply("round", {y})) : y;
}

// LiteRT finds each place in float32, so one on a pixel's edge may fall to either side. Our op
// finds it exactly, and would then take another pixel.
Value NearestPixels(Operation& node) {
  const auto& options = node.Options<NearestT>();
  Value y = node[0];
  for (const int axis : {2, 1}) {
    const Value count = Apply("gather", {node[1], node.IntConstant(axis - 1)});
    const Value from = Cast(SizeAt(y, axis), kFloat32);
    const Value to = Cast(count, kFloat32);
    const Value ratio =
        options.aligns_corners ? Where(to < 2, from, (from + -1) / (to + -1)) : from / to;
    const Value places =
        (Cast(Arange(count), kFloat32) + (options.has_half_pixels ? 0.5 : 0)) * ratio;
    const Value pixels = Cast(places, kFloat64) + (options.aligns_corners ? 0.5 : 0);
    y = Apply("gather", {y, Cast(Apply("minimum", {pixels, from + -1}), kInt64)}, {{"axis", axis}});
  }
  return y;
}

Value ScaledSoftmax(Operation& node) {
  const double beta = node.Options<SoftmaxT>().beta;
  return Apply("softmax", {beta == 1 ? node[0] : node[0] * beta});
}

Value L2Normalized(Operation& node) {
  const Value norm = Apply("reduce_norm2", {node[0]}, {{"axes", -1}, {"keep_dims", true}});
  return Activated(node[0] / Apply("clip", {norm}, {{"min", 1e-6}}),
                   node.Options<L2NormT>().activation);
}

Value ResponseNormalized(Operation& node) {
  const auto& options = node.Options<ResponseNormT>();
  const int64_t size = 2 * int64_t{options.radius} + 1;
  return Apply("lrn", {node[0]},
               {{"size", size},
                {"alpha", options.alpha * static_cast<double>(size)},
                {"beta", options.beta},
                {"bias", options.bias},
                {"axis", -1}});
}

template <typename Options, Word kOp>
Value Blocks(Operation& node) {
  return ChannelsLast(Apply(kOp.text, {ChannelsFirst(node[0])},
                            {{"block_size", node.Options<Options>().block_size}}));
}

constexpr Rule<Operation> kRules[] = {
    {"CONV_2D", Conv2D},
    {"DEPTHWISE_CONV_2D", DepthwiseConv},
    {"CONV_3D", Conv3},
    {"TRANSPOSE_CONV",
     +[](Operation& node) {
       return ConvTransposed(node, WindowOf(node.Options<TransposedConvT>()), {3, 0, 1, 2});
     }},
    {"CONV_3D_TRANSPOSE",
     +[](Operation& node) {
       return ConvTransposed(node, WindowOf(node.Options<Conv3DT>()), {4, 3, 0, 1, 2});
     }},
    {"CUSTOM/Convolution2DTransposeBias", ConvTransposedWithBias},
    {"AVERAGE_POOL_2D", Pooled<"average_pool">},
    {"MAX_POOL_2D", Pooled<"max_pool">},
    {"L2_POOL_2D", L2Pool},
    {"FULLY_CONNECTED", Dense},
    {"BATCH_MATMUL",
     +[](Operation& node) {
       const auto& options = node.Options<BatchMatMulT>();
       return MatMul(node[0], node[1], options.transposes_a, options.transposes_b);
     }},
    {"RESIZE_BILINEAR", Interpolated},
    {"RESIZE_NEAREST_NEIGHBOR", NearestPixels},
    {"DEPTH_TO_SPACE", Blocks<DepthToSpaceT, "depth_to_space">},
    {"SPACE_TO_DEPTH", Blocks<SpaceToDepthT, "space_to_depth">},
    {"SOFTMAX", ScaledSoftmax},
    {"LOG_SOFTMAX", "log_softmax"},
    {"L2_NORMALIZATION", L2Normalized},
    {"LOCAL_RESPONSE_NORMALIZATION", ResponseNormalized},
};

}  // namespace

Rules LayerRules() { return kRules; }

}  // namespace flatgrad::importers::tflite
