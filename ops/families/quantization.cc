// Linear quantisation, in which the integer q stands for (q - zero_point) * scale.
#include <algorithm>

#include "base/joined.h"
#include "base/memory.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/byte_layers.h"
#include "ops/primitives/quantize.h"
#include "ops/support/windows.h"

namespace flatgrad::ops {
namespace {

using primitives::IsByte;

// A vector as a tensor of `rank` axes that runs along `axis`; one element as a scalar.
Expr Along(Expr vector, int rank, int axis) {
  if (vector.size() == 1) return Reshape(vector, {});
  Require(vector.rank() == 1 && axis >= 0 && axis < rank, "a scale or zero point must be one ",
          "number or a vector along an axis, but is ", ToString(vector));
  Shape shape(rank, 1);
  shape[axis] = vector.size();
  return Reshape(vector, shape);
}

// A scale or zero point, which serves the whole of x, each position on an axis, or each block.
Expr Spread(const Call& call, Expr factor) {
  const Expr x = call[0];
  if (factor.size() == 1) return Reshape(factor, {});
  const int axis = x.Axis(call.Int("axis"));
  const int64_t length = x.dim(axis);
  Require(call.Int("block_size") >= 0, "block_size may not be negative");
  const int64_t block = std::min(call.Int("block_size"), length);
  Shape expected = {length};
  if (block > 0) {
    expected = x.shape();
    expected[axis] = DivideRoundingUp(length, block);
  }
  Require(factor.shape() == expected, "a scale or zero point for axis ", axis, " of ", ToString(x),
          " must be one number or ", ToString(expected), ", but is ", ToString(factor));
  if (block == 0) return Along(factor, x.rank(), axis);
  const Expr column = ExpandDims(factor, axis + 1);
  Shape repeated = column.shape();
  repeated[axis + 1] = block;
  expected[axis] *= block;
  return Slice(Reshape(BroadcastTo(column, repeated), expected), axis, 0, length);
}

// round(x / scale) + zero_point, saturated. x and scale have one dtype.
Expr RoundTo(DType dtype, Expr x, Expr scale, Expr zero_point) {
  if (IsByte(dtype) && x.dtype() == kFloat32 && x.size() > 1 && scale.rank() == 0 &&
      (!zero_point || zero_point.rank() == 0)) {
    return Emit(primitives::Quantize(),
                {x, scale, zero_point ? zero_point : Full(x, {dtype, {}}, 0)})[0];
  }
  const Expr rounded = Apply("round", {Cast(x / scale, Promote(x.dtype(), kFloat32))});
  return Cast(zero_point ? rounded + Cast(zero_point, rounded.dtype()) : rounded, dtype);
}

Expr Quantize(const Call& call) {
  const DType dtype = call.DTypeOr("dtype", call[2] ? call[2].dtype() : kUInt8);
  Require(IsInteger(dtype) && (!call[2] || call[2].dtype() == dtype), "the result must be ",
          "integers of the zero point's dtype, but is to be ", NameOf(dtype));
  const DType precision = call.DTypeOr("precision", call[1].dtype());
  Require(IsFloat(precision), "the scale must be a float, not ", NameOf(precision));
  return RoundTo(dtype, Cast(call[0], precision), Cast(Spread(call, call[1]), precision),
                 call[2] ? Spread(call, call[2]) : Expr());
}

Expr Dequantize(const Call& call, Expr x, Expr given_scale) {
  const Expr scale = Spread(call, given_scale);
  const DType wide = Promote(scale.dtype(), kFloat32);
  Require(IsFloat(scale.dtype()), "the scale must be a float, but is ", ToString(call[1]));
  Expr steps = Cast(x, wide);
  if (call[2]) steps = steps - Cast(Spread(call, call[2]), wide);
  return Cast(steps * scale, call.DTypeOr("dtype", scale.dtype()));
}

// Bytes in blocks go as dequantize_blocks, whose codes a product reads as they are. `range` says
// how few bits will hold them.
Expr DequantizeOp(const Call& call) {
  const std::optional<Ints> range = call.IntsFrom(call.inputs().size(), "range");
  Require(!range || range->size() == 2, "range must be the lowest and the highest integer");
  const Expr x =
      range ? Apply("clip", {call[0]}, {{"min", range->front()}, {"max", range->back()}}) : call[0];
  const Expr plain = Dequantize(call, x, call[1]);
  const int64_t block = call.Int("block_size");
  if (block < 4 || block % 4 != 0 || block > INT32_MAX || call[1].size() == 1 ||
      !IsByte(x.dtype()) || x.size() == 0)
    return plain;

  const int64_t axis = call.Int("axis");
  const int64_t length = x.dim(axis);
  const double lowest = range ? static_cast<double>(range->front()) : x.dtype() == kInt8 ? -128 : 0;
  const double span = range ? static_cast<double>(range->back()) - lowest : 255;
  if (span < 0 || span > 255 || std::abs(lowest) > 128 || block > 2 * length) return plain;
  const int bits = span < 4 ? 2 : span < 16 ? 4 : 8;
  const auto by_line = [&](Expr of) {
    return Reshape(MoveAxis(of, axis, -1), {x.size() / length, -1});
  };
  // Unsigned, and in whole blocks.
  Expr codes = Cast(by_line(x), kUInt8) + Cast(Scalar(Cast(x, kInt32), -lowest), kUInt8);
  codes = Concat({codes, FullAlong(codes, 1, RoundUp(length, block) - length, 0)}, 1);
  const int per_byte = 8 / bits;
  const int64_t count = codes.dim(1) / per_byte;
  Expr bytes = Slice(codes, 1, 0, count, per_byte);
  for (int place = 1; place < per_byte; ++place) {
    bytes = bytes + Slice(codes, 1, place, count, per_byte) * (1 << (place * bits));
  }
  const Expr scales = Cast(by_line(call[1]), Promote(call[1].dtype(), kFloat32));
  const Expr zeros =
      call[2] ? Cast(BroadcastTo(call[2].size() == 1 ? Reshape(call[2], {}) : by_line(call[2]),
                                 scales.shape()),
                     scales.dtype())
              : ZerosLike(scales);
  const Expr lines = Apply("dequantize_blocks", {bytes, scales, StopGradient(zeros - lowest)},
                           {{"bits", bits}, {"block_size", block}, {"length", length}});
  return Cast(MoveAxis(Reshape(lines, MoveAxis(x, axis, -1).shape()), -1, axis), plain.dtype());
}

Expr FakeQuantize(const Call& call) {
  const Expr integers = Apply("quantize", call.inputs(), call.attrs());
  return Apply("dequantize", {integers, call[1], call[2]}, call.attrs());
}

// The upstream gradient, but 0 where the integer saturates.
Expr StraightThrough(const Backward& b) {
  const DType dtype = Apply("quantize", b.inputs(), b.attrs()).dtype();
  const Expr steps = Apply("round", {b[0] / Spread(b, b[1])});
  const DType exact = SizeOf(dtype) <= 2 ? kFloat32 : kFloat64;
  const Expr level = Cast(steps, exact) + (b[2] ? Term(Cast(Spread(b, b[2]), exact)) : Term(0));
  return Where(Equal(Cast(Cast(level, dtype), exact), level), b.upstream(), 0);
}

Exprs DynamicQuantize(const Call& call) {
  const Expr x = call[0];
  const Expr low = Minimum(Min(x, Iota(x.rank())), 0);
  const Expr range = Maximum(Max(x, Iota(x.rank())), 0) - low;
  const Expr scale = Where(Equal(range, 0), 1, range / 255);
  const Expr zero_point = RoundTo(kUInt8, -low, scale, {});
  return {RoundTo(kUInt8, x, scale, zero_point), scale, zero_point};
}

// A factor of a product or a convolution. The zero point broadcasts to it.
struct Bytes {
  Bytes(Expr given, Expr zero_point) : q(given), zero(zero_point) {
    Require(IsByte(q.dtype()) && (!zero || zero.dtype() == q.dtype()),
            "operands must be 8-bit integers, with zero points of the same dtype, but one is ",
            ToString(q));
    if (!zero) zero = Scalar(q, 0);
    if (zero.size() == 1) zero = Reshape(zero, {});
    Require(BroadcastShapes(zero.shape(), q.shape()) == q.shape(), "the zero point ",
            ToString(zero), " does not fit ", ToString(q));
  }

  Expr q;
  Expr zero;
};

// A primitive takes one zero point for x, and for w one for each place on `axis`. The sums are
// linear in each factor, so any other zero points are a second factor, whose sums are taken away.
Expr ByteSums(auto primitive, const Bytes& x, const Bytes& w, int axis) {
  if (x.zero.rank() > 0) {
    return ByteSums(primitive, {x.q, {}}, w, axis) -
           ByteSums(primitive, {BroadcastTo(x.zero, x.q.shape()), {}}, w, axis);
  }
  if (w.zero.size() != WithRank(w.zero, w.q.rank()).dim(axis)) {
    return ByteSums(primitive, x, {w.q, {}}, axis) -
           ByteSums(primitive, x, {BroadcastTo(w.zero, w.q.shape()), {}}, axis);
  }
  const TensorType type = primitive.Infer({x.q.type(), w.q.type()})[0];
  CheckShape(type.shape);
  if (x.q.size() == 0 || w.q.size() == 0 || type.size() == 0) return Full(x.q, type, 0);
  const Expr zeros = BroadcastTo(Reshape(w.zero, {-1}), {w.q.dim(axis)});
  return Emit(primitive, {x.q, w.q, x.zero, zeros})[0];
}

// For a product's left operand, a vector has an element for each row.
Expr ByRow(Expr factor) { return factor && factor.rank() == 1 ? Along(factor, 2, 0) : factor; }

Expr IntegerProduct(const Call& call) {
  Bytes a(call[0], ByRow(call[2]));
  Bytes b(call[1], call[3]);
  if (a.q.rank() == 1) a.q = ExpandDims(a.q, 0);
  if (b.q.rank() == 1) b = {ExpandDims(b.q, 1), Reshape(b.zero, {-1, 1})};
  Require(a.q.rank() > 0 && b.q.rank() > 0 && a.q.dim(-1) == b.q.dim(-2) &&
              BroadcastShapes(primitives::BatchOf(a.q.shape()), primitives::BatchOf(b.q.shape())),
          "cannot multiply a: ", ToString(call[0]), " by b: ", ToString(call[1]),
          ". A row of a must be as long as a column of b, and their leading axes must broadcast.");
  Expr sums = ByteSums(primitives::ByteProduct(), a, b, -1);
  if (call[0].rank() == 1) sums = Squeeze(sums, -2);
  return call[1].rank() == 1 ? Squeeze(sums, -1) : sums;
}

Expr IntegerConv(const Call& call) {
  const Expr x = call[0];
  const Expr w = call[1];
  primitives::ConvShape shape = CheckWeights(call);
  CheckChannels(call, shape.groups * shape.in_channels);
  shape.window = SlideWindow(call, x, SpatialShape(w), /*ceil_mode=*/false).window;
  const Bytes images(ChannelsLast(x), call[2] ? Along(call[2], 1, 0) : Expr());
  const Bytes filters(w, call[3] ? Along(call[3], w.rank(), 0) : Expr());
  return ChannelsFirst(ByteSums(primitives::ByteConvolution{shape}, images, filters, 0));
}

// The operands are (a, scale, zero point), the same for b, and then the result's two. As in ONNX
// Runtime, the sums are scaled in float32.
Expr Requantize(const Call& call, Expr sums, Expr a_scale, Expr b_scale) {
  const Expr factor = a_scale * b_scale / ByRow(call[6]);
  const DType wide = Promote(factor.dtype(), kFloat32);
  const Expr steps = Cast(sums, wide) * Cast(factor, wide);
  return RoundTo(call[7].dtype(), steps, Scalar(steps, 1), ByRow(call[7]));
}

Expr QuantizedMatMul(const Call& call) {
  const Expr sums = Apply("matmul_integer", {call[0], call[3], call[2], call[5]});
  return Requantize(call, sums, ByRow(call[1]), call[4]);
}

Expr QuantizedConv(const Call& call) {
  Expr sums = Apply("conv_integer", {call[0], call[3], call[2], call[5]}, call.attrs());
  Require(call[1].size() == 1 && call[6].size() == 1 && call[7].size() == 1,
          "only the weights may have a scale for each channel");
  if (call[8]) sums = sums + Along(call[8], sums.rank(), 1);
  return Requantize(call, sums, Reshape(call[1], {}), Along(call[4], sums.rank(), 1));
}

std::vector<AttrSpec> ConvAttrs() {
  return {{"auto_pad", "NOTSET"},
          {"group", 1},
          OptionalAttr("dilations", AttrType::kInts),
          OptionalAttr("kernel_shape", AttrType::kInts),
          OptionalAttr("pads", AttrType::kInts),
          OptionalAttr("strides", AttrType::kInts)};
}

std::vector<AttrSpec> DequantizeAttrs() {
  return {{"axis", 1}, {"block_size", 0}, OptionalAttr("dtype", AttrType::kString)};
}

std::vector<AttrSpec> QuantizeAttrs() {
  std::vector<AttrSpec> attrs = DequantizeAttrs();
  attrs.push_back(OptionalAttr("precision", AttrType::kString));
  return attrs;
}

}  // namespace

void AddQuantizationOps(OpRegistry& registry) {
  registry.Add({
      .name = "quantize",
      .doc = "round(x / scale) + zero_point, with ties to even, saturated to the zero point's "
             "dtype or uint8. The scale is one number, a vector along the axis, or with block_size "
             "one for each block along it.",
      .inputs = {Setting(Untyped("x")), Setting(Untyped("scale")), Optional(Index("zero_point"))},
      .attrs = QuantizeAttrs(),
      .no_gradient = true,
      .expand = Quantize,
      .samples = {"[4]{-9,1,3,1000} []{2} uint8[]{1} -> uint8[4]{0,1,3,255}",
                  R"([2,2]{-4,4,8,8} [2]{2,4} dtype="int8" -> int8[2,2]{-2,1,4,2})"},
      .rejects = {{"[2,3] [2]", "one number or [3]"}},
  });
  registry.Add({
      .name = "dequantize",
      .doc =
          "(x - zero_point) * scale, with scales as for quantize. x is first clipped to `range`, "
          "and blocks of it are then held in as few bits as that needs.",
      .inputs = {Index("x"), Setting(Untyped("scale")), Optional(Index("zero_point"))},
      .attrs = Joined(DequantizeAttrs(), {OptionalAttr("range", AttrType::kInts)}),
      .expand = DequantizeOp,
      .samples =
          {"uint8[2]{0,7} []{2} uint8[]{3} -> [2]{-6,8} <- _ []{1}",
           "int8[1,3]{1,2,3} [1,2]{2,10} block_size=2 -> [1,3]{2,4,30}",
           ("int8[5,1]{-8,7,9,0,1} [2,1]{2,10} int8[2,1]{1,-2} axis=0 block_size=4 range=[-8,7] "
            "-> [5,1]{-18,12,12,-2,30} <- _ [2,1]{2,3}"),
           "int8[1,5]{-128,127,0,1,2} [1,2]{1,2} block_size=4 -> [1,5]{-128,127,0,1,4}"},
  });
  registry.Add({
      .name = "fake_quantize",
      .doc = "quantize and then dequantize. As in PyTorch, the gradient passes straight through to "
             "x wherever the integer does not saturate, and the scale gets none.",
      .kind = OpKind::kRounding,
      .departs_from_slope = true,
      .inputs = {Untyped("x"), Setting(Untyped("scale")), Optional(Index("zero_point"))},
      .attrs = {{"axis", 1}, {"block_size", 0}},
      .expand = FakeQuantize,
      .bp = [](const Backward& b) { return Exprs{StraightThrough(b)}; },
      .samples =
          {"[4]{-9,1,3,1000} []{2} uint8[]{1} kink -> [4]{-2,0,4,508} <- [4]{0,1,1,0} []{0}"},
  });
  registry.Add({
      .name = "quantize_to_floats",
      .doc = "The first half of fake_quantize: the result of quantize, held in floats so that the "
             "gradient can pass.",
      .kind = OpKind::kRounding,
      .departs_from_slope = true,
      .inputs = {Untyped("x"), Setting(Untyped("scale")), Optional(Index("zero_point"))},
      .attrs = QuantizeAttrs(),
      .expand =
          [](const Call& call) {
            return Cast(Apply("quantize", call.inputs(), call.attrs()),
                        Promote(call[1].dtype(), kFloat32));
          },
      .bp = [](const Backward& b) { return Exprs{StraightThrough(b) / Spread(b, b[1])}; },
      .samples = {"float32[3]{-9,3,1000} float32[]{2} uint8[]{1} kink -> float32[3]{0,3,255} "
                  "<- float32[3]{0,0.5,0} float32[]{0}"},
  });
  registry.Add({
      .name = "dequantize_floats",
      .doc = "The second half of fake_quantize: dequantize of integers that are held in floats.",
      .kind = OpKind::kRounding,
      .departs_from_slope = true,
      .inputs = {Untyped("x"), Setting(Untyped("scale")), Optional(Index("zero_point"))},
      .attrs = DequantizeAttrs(),
      .expand = [](const Call& call) { return Dequantize(call, call[0], StopGradient(call[1])); },
      .samples = {"[2]{0,7} []{2} uint8[]{3} kink -> [2]{-6,8} <- [2]{2,2} []{0}"},
  });
  registry.Add({
      .name = "dynamic_quantize",
      .doc = "quantize to uint8, with the scale and zero point that span x and 0.",
      .inputs = {"x"},
      .outputs = {"y", "scale", "zero_point"},
      .no_gradient = true,
      .expand = DynamicQuantize,
      .samples = {"[3]{-110,0,400} -> uint8[3]{0,55,255} []{2} uint8[]{55}",
                  "[1]{0} -> uint8[1]{0} []{1} uint8[]{0}"},
  });
  registry.Add({
      .name = "matmul_integer",
      .doc = "The exact int32 matmul of 8-bit integers less their zero points, which may be one "
             "for each row of a and each column of b.",
      .inputs = {Index("a"), Index("b"), Optional(Index("a_zero_point")),
                 Optional(Index("b_zero_point"))},
      .no_gradient = true,
      .expand = IntegerProduct,
      .samples = {"uint8[2,2]{1,2,3,4} int8[2,1]{-1,2} uint8[2]{1,2} -> int32[2,1]{2,3}",
                  "uint8[1,601]~255..255 uint8[601,1]~255..255 -> int32[1,1]{39080025}",
                  "int8[2]{1,-2} uint8[2]{3,5} _ uint8[]{1} -> int32[]{-6}",
                  "uint8[1,0] int8[0,2] -> int32[1,2]{0,0}"},
      .rejects = {{"int32[1,1] int32[1,1]", "8-bit"},
                  {"int8[1,2] int8[3,1]", "cannot multiply"},
                  {"int8[1,2] int8[2,3] _ int8[2]", "does not fit"}},
  });
  registry.Add({
      .name = "conv_integer",
      .doc = "The exact int32 conv of 8-bit integers less their zero points.",
      .inputs = {Index("x"), Index("w"), Optional(Index("x_zero_point")),
                 Optional(Index("w_zero_point"))},
      .attrs = ConvAttrs(),
      .no_gradient = true,
      .expand = IntegerConv,
      .samples = {"uint8[1,1,2]{3,5} uint8[1,1,2]{1,2} uint8[]{1} pads=[1,0] -> int32[1,1,2]{4,10}",
                  "uint8[1,2,1]{3,5} int8[2,1,1]{-1,2} uint8[2]{1,2} int8[2]{1,0} group=2 "
                  "-> int32[1,2,1]{-4,6}"},
  });
  registry.Add({
      .name = "quantized_matmul",
      .doc = "The matmul of two quantised tensors, quantised again.",
      .inputs = {Index("a"), Setting("a_scale"), Index("a_zero_point"), Index("b"),
                 Setting("b_scale"), Index("b_zero_point"), Setting("y_scale"),
                 Index("y_zero_point")},
      .no_gradient = true,
      .expand = QuantizedMatMul,
      .samples = {"uint8[1,2]{3,5} []{2} uint8[]{1} uint8[2,2]{1,100,2,100} []{1} uint8[]{0} []{4} "
                  "uint8[]{10} -> uint8[1,2]{15,255}"},
  });
  registry.Add({
      .name = "quantized_conv",
      .doc = "The conv of two quantised tensors, plus an int32 bias, quantised again.",
      .inputs = {Index("x"), Setting("x_scale"), Index("x_zero_point"), Index("w"),
                 Setting("w_scale"), Index("w_zero_point"), Setting("y_scale"),
                 Index("y_zero_point"), Optional(Index("bias"))},
      .attrs = ConvAttrs(),
      .no_gradient = true,
      .expand = QuantizedConv,
      .samples =
          {"uint8[1,1,2]{3,5} []{2} uint8[]{1} int8[2,1,2]{1,2,1,0} [2]{1,4} int8[]{0} []{4} "
           "uint8[]{10} int32[2]{2,0} -> uint8[1,2,1]{16,14}"},
  });
}

}  // namespace flatgrad::ops
