// Products and convolutions of bytes, and those of floats that were made of bytes. Weights are
// packed by a step of their own, which for constants runs once.
#include "ops/primitives/byte_layers.h"

#include <cstring>

#include "backends/cpu/lowering/convolution.h"
#include "backends/cpu/lowering/lowerings.h"
#include "backends/cpu/lowering/packed_byte_layer.h"
#include "base/joined.h"
#include "runtime/compile/dequantized.h"

namespace flatgrad::cpu {
namespace {

using kernels::ByteShape;
using kernels::FindByteLoops;
using ops::ElementOp;
using primitives::ByteConvolution;
using primitives::ByteProduct;
using primitives::Convolution;
using primitives::ConvPass;
using primitives::ConvShape;
using primitives::Product;
using runtime::Dequantized;

// So many products of two differences of bytes cannot overflow int32.
constexpr int64_t kMaxExactDepth = INT32_MAX / (255 * 255);

// Weights [count, depth, columns], and their zero points [count, columns].
struct PackBytes {
  const kernels::ByteLoops* loops = &FindByteLoops();

  static kernels::ByteMatrices MatricesOf(const TensorType& weights) {
    return {weights.shape[0], weights.shape[1], weights.shape[2], weights.dtype == kInt8};
  }

  const char* name() const { return "pack_bytes"; }
  Attrs Parameters() const { return {{"layout", Ints{loops->lanes, loops->step_depth}}}; }
  ops::Types Infer(ops::TypeSpan inputs) const {
    return {{kUInt8, {MatricesOf(inputs[0]).PackedBytes(*loops)}}};
  }
  void Unpack(const Tensor& packed, Tensor& weights) const {
    MatricesOf(weights.type()).Unpack(*loops, packed.data(), weights.mutable_data<uint8_t>());
  }
};

Kernel LowerPacking(const PackBytes& packing, const KernelSpec& spec) {
  kernels::ByteMatrices matrices = PackBytes::MatricesOf(spec.inputs[0]);
  std::ranges::copy(spec.inputs[0].strides, matrices.strides.begin());
  std::ranges::copy(spec.inputs[1].strides, matrices.zero_strides.begin());
  const auto run = [matrices, loops = packing.loops](const KernelCall& call) {
    matrices.Pack(*loops, call.input<uint8_t>(0), call.input<uint8_t>(1), call.outputs[0],
                  call.workers);
  };
  return {run, {.splits = true}};
}

// The operands are the primitive's, with the weights and their zero points as PackBytes takes them.
Ids AddLayer(ByteShape shape, const Ids& inputs, TensorType result, ProgramBuilder& builder) {
  shape.is_signed = builder.TypeOf(inputs[0]).dtype == kInt8;
  const Id packed = builder.Add(PackBytes(), {inputs[1], inputs[3]})[0];
  return builder.Add(PackedByteLayer{shape, std::move(result)},
                     {builder.Dense(inputs[0]), packed, inputs[2]});
}

// A leading axis that only a has joins the rows, and one that only b has joins the columns, so that
// neither is repeated.
Ids RewriteProduct(const ByteProduct& product, Ids inputs, ProgramBuilder& builder) {
  const Shape whole = product.Infer(builder.program().TypesOf(inputs))[0].shape;
  const int64_t last = std::ssize(whole) - 1;
  Shape shapes[2];
  for (const int side : {0, 1}) {
    const Shape& own = builder.TypeOf(inputs[side]).shape;
    shapes[side] = Joined(Shape(whole.size() - own.size(), 1), own);
    inputs[side] = builder.Reshape(inputs[side], shapes[side]);
  }
  Ints stack, rows, columns;
  for (int64_t axis = 0; axis < last - 1; ++axis)
    (shapes[1][axis] == 1 ? rows : shapes[0][axis] == 1 ? columns : stack).push_back(axis);
  const Ints order = Joined(Joined(stack, rows), Joined(Joined(Ints{last - 1}, columns), {last}));
  const Shape sizes = Permuted(whole, order);
  const int64_t count = ElementCount(Permuted(whole, stack));
  const int64_t k = shapes[0].back();
  const int64_t n = ElementCount(Permuted(whole, columns)) * whole.back();

  ByteShape shape = {.conv = {.batch = count, .in_channels = k, .out_channels = n},
                     .stacked = count > 1};
  primitives::WindowAxis& m = shape.conv.window.axes.back();
  m.input = m.output = ElementCount(whole) / count / n;
  inputs[0] = builder.Transpose(inputs[0], order);
  inputs[1] = builder.Reshape(builder.Transpose(inputs[1], order), {count, k, n});
  const Id zeros = builder.Broadcast(inputs[3], {n / whole.back(), whole.back()});
  inputs[3] = builder.Broadcast(builder.Reshape(zeros, {n}), {count, n});
  const Shape result = Joined(Shape(sizes.begin(), sizes.end() - 1 - std::ssize(columns)), {n});
  const Id sums = AddLayer(shape, inputs, {kInt32, result}, builder)[0];
  return {builder.Transpose(builder.Reshape(sums, sizes), InversePermutation(order))};
}

// [filters, 1, taps...] as one matrix, with each row of the window padded.
Id DepthwiseMatrix(const ByteShape& shape, Id weights, Id zeros, ProgramBuilder& builder) {
  const int64_t filters = shape.filters();
  const int64_t taps = shape.conv.window.axes.back().kernel;
  const int64_t lines = shape.conv.window.taps() / taps;
  const int64_t padded = shape.PaddedTaps(FindByteLoops());
  const Id rows = builder.Transpose(builder.Reshape(weights, {filters, lines, taps}), {1, 2, 0});
  const Id padding = builder.Broadcast(zeros, {lines, padded - taps, filters});
  return builder.Reshape(builder.Concat({rows, padding}, 1), {1, lines * padded, filters});
}

Ids RewriteConvolution(const ByteConvolution& convolution, Ids inputs, ProgramBuilder& builder) {
  const TensorType result = convolution.Infer(builder.program().TypesOf(inputs))[0];
  ByteShape shape = {convolution.shape};
  ConvShape& conv = shape.conv;
  inputs[0] = WithoutBorder(inputs[0], builder.Uniform(inputs[2]), conv.window, builder);
  const int64_t filters = shape.filters();
  if (conv.groups > 1 && conv.in_channels == 1 && conv.out_channels > 1 &&
      conv.out_channels < FindByteLoops().lanes) {
    // Too few filters for a vector share a channel, so each gets a copy of it.
    Shape images = Joined(builder.TypeOf(inputs[0]).shape, {1});
    inputs[0] = builder.Reshape(inputs[0], images);
    images.back() = std::exchange(conv.out_channels, 1);
    inputs[0] = builder.Broadcast(inputs[0], images);
    conv.groups = filters;
  }
  if (shape.IsDepthwise()) {
    inputs[1] = DepthwiseMatrix(shape, inputs[1], inputs[3], builder);
    inputs[3] = builder.Reshape(inputs[3], {1, filters});
    return AddLayer(shape, inputs, result, builder);
  }
  const int64_t taps = conv.window.taps();
  const Id by_tap = builder.Transpose(
      builder.Reshape(inputs[1], {conv.groups, conv.out_channels, conv.in_channels, taps}),
      {0, 1, 3, 2});
  inputs[1] = builder.Transpose(
      builder.Reshape(by_tap, {conv.groups, conv.out_channels, taps * conv.in_channels}),
      {0, 2, 1});
  inputs[3] = builder.Reshape(inputs[3], {conv.groups, conv.out_channels});
  return AddLayer(shape, inputs, result, builder);
}

// The floats that `layer` gives for two dequantised operands, if the first has one scale and zero
// point, and the second has them along `axis`, which becomes the result's last.
std::optional<Id> InBytes(auto layer, const Ids& inputs, size_t axis, ProgramBuilder& builder) {
  const std::optional<Dequantized> w = FindDequantized(builder, inputs[1]);
  const std::optional<Dequantized> x = w ? FindDequantized(builder, inputs[0]) : std::nullopt;
  if (!x) return std::nullopt;
  const std::optional<Id> x_zero = Repeated(builder, x->zero);
  const std::optional<Id> x_scale = Repeated(builder, x->scale);
  const std::optional<Id> w_zeros = Repeated(builder, w->zero, axis);
  const std::optional<Id> w_scales = Repeated(builder, w->scale, axis);
  if (!x_zero || !x_scale || !w_zeros || !w_scales) return std::nullopt;
  const Id sums =
      builder.Apply(ops::Primitive::Of(layer), {x->bytes, w->bytes, *x_zero, *w_zeros})[0];
  return builder.Element(ElementOp::kMultiply,
                         {Cast(builder, sums, kFloat32),
                          builder.Element(ElementOp::kMultiply, {*w_scales, *x_scale})});
}

std::optional<Id> ProductInBytes(const Product& /*product*/, const Ids& inputs,
                                 ProgramBuilder& builder) {
  const Shape& b = builder.TypeOf(inputs[1]).shape;
  if (b.end()[-2] > kMaxExactDepth) return std::nullopt;
  return InBytes(ByteProduct(), inputs, b.size() - 1, builder);
}

// A copy of the first operand that waits for the second. What is made of it is not a constant, and
// so is made on each run, when it is needed, and never kept.
struct CopyLater {
  const char* name() const { return "copy_later"; }
  ops::Types Infer(ops::TypeSpan inputs) const { return {inputs[0]}; }
};

Kernel LowerCopyLater(const CopyLater& /*copy*/, const KernelSpec& spec) {
  return {[bytes = spec.outputs[0].bytes()](const KernelCall& call) {
    std::memcpy(call.outputs[0], call.inputs[0], bytes);
  }};
}

std::optional<Id> ConvolutionInBytes(const Convolution& convolution, const Ids& inputs,
                                     ProgramBuilder& builder) {
  const ConvShape& shape = convolution.shape;
  if (convolution.pass == ConvPass::kForward) {
    if (shape.in_channels * shape.window.taps() > kMaxExactDepth) return std::nullopt;
    return InBytes(ByteConvolution{shape}, inputs, 0, builder);
  }
  // The gradient is in floats, but no float copy of the weights outlives its step.
  if (convolution.pass != ConvPass::kInputGradient || builder.IsConstant(inputs[0]) ||
      !builder.IsConstant(inputs[1])) {
    return std::nullopt;
  }
  std::optional<Dequantized> w = FindDequantized(builder, inputs[1]);
  if (!w) return std::nullopt;
  w->bytes = builder.Add(CopyLater(), {builder.Dense(w->bytes), inputs[0]})[0];
  return builder.Apply(ops::Primitive::Of(convolution), {inputs[0], Dequantize(builder, *w)})[0];
}

}  // namespace

void AddByteLayersLowerings(Lowerings& lowerings) {
  lowerings.Add<ByteProduct>({.rewrite = RewriteProduct});
  lowerings.Add<ByteConvolution>({.rewrite = RewriteConvolution});
  lowerings.Add<PackBytes>({.lower = LowerPacking});
  lowerings.Add<CopyLater>({.lower = LowerCopyLater});
  lowerings.AddShortcut(ProductInBytes);
  lowerings.AddShortcut(ConvolutionInBytes);
}

}  // namespace flatgrad::cpu
