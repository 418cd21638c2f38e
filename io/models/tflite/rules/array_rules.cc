// Arithmetic, reductions, shapes, indexing and conversions.
#include <cmath>

#include "base/joined.h"
#include "io/models/tflite/rules/operation.h"

namespace flatgrad::importers::tflite {
namespace {

using namespace schema;  // NOLINT(*using-namespace): the generated tables.

// Arithmetic.

template <typename Options, Word kOp>
Value Fused(Operation& node) {
  return Activated(Apply(kOp.text, node.Operands(2)), node.Options<Options>().activation);
}

template <Activation kActivation>
Value Curve(Value x) {
  return Activated(x, kActivation);
}

// A vector chooses whole rows.
Value Select(Operation& node) {
  return Where(node.StatedRank(0) == 1 ? AlignTo(node[0], node[1], {0}) : node[0], node[1],
               node[2]);
}

Value Bucketized(Operation& node) {
  const std::vector<float>& listed = node.Options<BucketizeT>().boundaries;
  const std::vector<double> bounds(listed.begin(), listed.end());
  const Value edges = node.Constant(Tensor::FromDoubles({kFloat64, {std::ssize(bounds)}}, bounds));
  const Value is_past = Apply("boolean_not", {Apply("less", {ExpandDims(node[0], -1), edges})});
  return Apply("reduce_sum", {node.AsResult(is_past)}, {{"axes", -1}});
}

template <Word kOp>
Value Drawn(Operation& node) {
  const Value like = Apply("fill", {node[0]});
  const auto& options = node.Options<RandomT>();
  return Apply(kOp.text, {like, node.draft.RandomKey()},
               {{"seed", options.seed ^ options.seed_2 ^ like.id}});
}

// Reductions.

// Axes may repeat, and with none nothing is reduced.
template <Word kOp>
Value Reduced(Operation& node) {
  Attrs attrs = {{"keep_dims", node.Options<ReduceT>().keeps_axes}, {"noop_if_no_axes", true}};
  std::optional<Ints> axes = node.StoredInts(1);
  if (!axes) {
    return Apply(kOp.text, {node[0], AsList(Apply("nonzero", {IsListed(node[0], node[1])}))},
                 attrs);
  }
  for (int64_t& axis : *axes)
    axis += axis < 0 && -axis <= node.StatedRank(0) ? node.StatedRank(0) : 0;
  SortDistinct(*axes);
  attrs.Set("axes", *axes);
  return Apply(kOp.text, {node[0]}, attrs);
}

template <Word kOp>
Value Position(Operation& node) {
  return node.AsResult(Apply(kOp.text, {node[0]}, {{"axis", node.StoredInt(1)}}));
}

Values TopK(Operation& node) {
  const Values top = node.ApplyAll("top_k", {node[0], AsList(node[1])}, {}, 2);
  return {top[0], node.AsResult(top[1], 1)};
}

// Shapes.

Value Reshaped(Operation& node) {
  if (node.Has(1) && (node.StatedRank(1) == 1 || node.source.options.AsNewShape() == nullptr)) {
    return Apply("reshape", node.Operands(2));
  }
  const Ints sizes = IntsOf(node.Options<NewShapeT>().sizes);
  return Reshape(node[0], sizes == Ints{0} ? Ints() : sizes);  // As old files say a scalar.
}

Value Squeezed(Operation& node) {
  const Ints axes = IntsOf(node.Options<SqueezeAxesT>().axes);
  return Apply("squeeze", {node[0]}, axes.empty() ? Attrs() : Attrs{{"axes", axes}});
}

Value Padded(Operation& node, const char* mode) {
  const Value amounts = Reshape(Transpose(node[1], {1, 0}), {-1});
  return Apply("pad", {node[0], amounts, node.Has(2) ? Reshape(node[2], {}) : Value()},
               {{"mode", mode}});
}

Values SplitBySizes(Operation& node) {
  const int64_t axis = node.StoredInt(2);
  const Value sizes = AsList(node[1]);
  const Value rest = SizeAt(node[0], axis) - Apply("reduce_sum", {Apply("relu", {sizes})});
  return node.ApplyAll("split", {node[0], Where(sizes < 0, rest, sizes)}, {{"axis", axis}},
                       node.outputs.size());
}

Value Sliced(Operation& node) {
  const Value begin = AsList(node[1]);
  const Value sizes = AsList(node[2]);
  return Apply("slice",
               {node[0], begin, Where(sizes < 0, node.IntConstant(kMaxElements), begin + sizes)});
}

Value StridedSliced(Operation& node) {
  const auto& options = node.Options<StridedSliceT>();
  return Apply("strided_slice",
               {node[0], node[1], options.end_is_offset ? node[1] + node[2] : node[2], node[3]},
               {{"begin_mask", options.begin_mask},
                {"end_mask", options.end_mask},
                {"ellipsis_mask", options.ellipsis_mask},
                {"new_axis_mask", options.new_axis_mask},
                {"shrink_axis_mask", options.shrink_axis_mask}});
}

// Indexing.

Value SizesOf(Value x, int64_t start, int64_t end = kMaxRank) {
  return Apply("shape_of", {x}, {{"start", start}, {"end", end}});
}

// With batch axes, x is seen as [samples, outer, axis, inner].
Value Gathered(Operation& node) {
  const auto& options = node.Options<GatherT>();
  if (options.batch_axes == 0) return Apply("gather", node.Operands(2), {{"axis", options.axis}});
  const int64_t axis = options.axis + (options.axis < 0 ? node.StatedRank(0) : 0);
  const int64_t batch = options.batch_axes + (options.batch_axes < 0 ? node.StatedRank(1) : 0);
  const auto count = [](Value x, int64_t start, int64_t end) {
    return Apply("reduce_prod", {SizesOf(x, start, end)});
  };
  const Value x = node[0];
  const Value samples = count(x, 0, batch);
  const Value outer = count(x, batch, axis);
  const Value inner = count(x, axis + 1, kMaxRank);
  const Value picks = count(node[1], batch, kMaxRank);
  const Value one = node.IntConstant(1);
  const Value table =
      Apply("reshape", {x, Apply("stack", {samples, outer, SizeAt(x, axis), inner})});
  const Value places = Apply(
      "broadcast_to", {Apply("reshape", {node[1], Apply("stack", {samples, one, picks, one})}),
                       Apply("stack", {samples, outer, picks, inner})});
  return Apply("reshape",
               {Apply("gather_elements", {table, places}, {{"axis", 2}}),
                Concat({SizesOf(x, 0, axis), SizesOf(node[1], batch), SizesOf(x, axis + 1)}, 0)});
}

Value Scattered(Operation& node) {
  const Value zeros = Apply("fill", {node[2], Like(node[1], 0)});
  return Apply("scatter_nd", {zeros, node[0], node[1]}, {{"reduction", "add"}});
}

Value FromSparse(Operation& node) {
  const Value places =
      Apply("reshape", {node[0], Apply("stack", {node.IntConstant(-1), Apply("size", {node[1]})})});
  return Apply("scatter_nd", {Apply("fill", {node[1], node[3]}), places,
                              Apply("broadcast_to", {node[2], SizesOf(places, 0, 1)})});
}

// A negative index is on nowhere.
Value Hot(Operation& node) {
  const Value depth = CastLike(Reshape(node[1], {}), node[0]);
  const Value values = Concat({Reshape(node[3], {1}), Reshape(node[2], {1})}, 0);
  return Apply("onehot", {Where(node[0] < 0, depth, node[0]), depth, values},
               {{"axis", node.Options<OneHotT>().axis}});
}

Values Distinct(Operation& node) {
  const Values found = node.ApplyAll("unique", {node[0]}, {{"sorted", false}}, 3);
  return {found[0], node.AsResult(found[2], 1)};
}

// The start moves back until the update fits. Along each axis in turn, the update is stretched to
// x's size, and a mask tells where it counts.
Value UpdatedSlice(Operation& node) {
  const Value room = ShapeOf(node[0]) - ShapeOf(node[1]);
  const Value starts = Apply("minimum", {Apply("relu", {AsList(node[2])}), room});
  Value update = node[1];
  Value is_inside = node.Constant(Tensor::Scalar(kBool, 1));
  for (int64_t axis = 0; axis < std::min<int64_t>(node.StatedRank(0), kMaxRank); ++axis) {
    if (node.StatedSize(0, axis) == node.StatedSize(1, axis) && node.StatedSize(0, axis) > 0)
      continue;
    const Value places =
        Arange(SizeAt(node[0], axis)) - Apply("gather", {starts, node.IntConstant(axis)});
    const Value nearest = Apply("minimum", {Apply("relu", {places}), SizeAt(node[1], axis) + -1});
    update = Apply("gather", {update, nearest}, {{"axis", axis}});
    is_inside = Apply("boolean_and",
                      {is_inside, AlignTo(Apply("equals", {places, nearest}), node[0], {axis})});
  }
  return Where(is_inside, update, node[0]);
}

// Conversions.

// These work on a quantised tensor's integers.
Value StoredForm(Operation& node) {
  return IsQuantized(node.Operand(0)) ? OnGrid("quantize", node[0], node.Operand(0)) : node[0];
}
Value FromStoredForm(Operation& node, Value y) {
  return IsQuantized(node.Result()) ? OnGrid("dequantize", y, node.Result()) : y;
}

Value Converted(Operation& node) { return FromStoredForm(node, node.AsResult(StoredForm(node))); }

DType UnsignedOf(int bytes) {
  return bytes == 1 ? kUInt8 : bytes == 2 ? kUInt16 : bytes == 4 ? kUInt32 : kUInt64;
}

// A wider element is a last axis of narrower ones, the lowest first.
Value Reinterpreted(Operation& node) {
  const DType dtype = DTypeOf(node.Result());
  const int from = SizeOf(DTypeOf(node.Operand(0)));
  const int to = SizeOf(dtype);
  Value x = StoredForm(node);
  if (from != to) {
    const Value wide = Cast(Apply("bitcast", {x}, {{"dtype", UnsignedOf(from)}}), kUInt64);
    const Value shifts =
        Cast(Arange(node.IntConstant(std::max(from / to, to / from))) * (8 * std::min(from, to)),
             kUInt64);
    x = Cast(from > to ? Apply("rshift_bits", {ExpandDims(wide, -1), shifts})
                       : Apply("reduce_sum", {Apply("shift_bits", {wide, shifts})}, {{"axes", -1}}),
             UnsignedOf(to));
  }
  return FromStoredForm(node, Apply("bitcast", {x}, {{"dtype", dtype}}));
}

// The range moves until 0 is one of its levels.
Value FakeQuantized(Operation& node) {
  const auto& options = node.Options<FakeQuantizeT>();
  Require(options.bits >= 2 && options.bits <= 16 && options.min < options.max,
          "its range or its bits are impossible");
  const auto steps = static_cast<float>((1 << options.bits) - (options.is_narrow ? 2 : 1));
  const float scale = (options.max - options.min) / steps;
  const float zero = std::round(std::clamp(-options.min / scale, 0.0F, steps));
  return Apply("fake_quantize", {Clip(node[0], -zero * scale, (steps - zero) * scale),
                                 node.Constant(Tensor::Scalar(kFloat32, scale)),
                                 node.Constant(Tensor::Scalar(kInt32, 0))});
}

// Complex numbers.

Values Spectrum(Operation& node) {
  const Values lengths = node.ApplyAll("unstack", {AsList(node[1])}, {}, 2);
  Value y = Apply("dft", {ExpandDims(node[0], -1), lengths[1]}, {{"axis", -2}, {"onesided", true}});
  const Ints stored = node.StoredInts(1).value_or(Ints());
  const bool is_one_row = stored.size() == 2 && stored[0] == 1;
  y = is_one_row ? Apply("narrow", {y}, {{"axis", -3}, {"count", 1}})
                 : Apply("dft", {y, lengths[0]}, {{"axis", -3}});
  return node.ApplyAll("unstack", {y}, {{"axis", -1}}, 2);
}

Value ImaginaryPart(Operation& node) {
  const Value real = node[0];
  return node.operands[0].imaginary ? node.operands[0].imaginary : Apply("zeros_like", {real});
}

// A norm's gradient is finite at 0.
Value Magnitude(Operation& node) {
  return Apply("reduce_norm2", {Apply("stack", {node[0], ImaginaryPart(node)})}, {{"axes", 0}});
}

constexpr Rule<Operation> kRules[] = {
    {"ADD", Fused<AddT, "add">},
    {"SUB", Fused<SubtractT, "subtract">},
    {"MUL", Fused<MultiplyT, "multiply">},
    {"DIV", Fused<DivideT, "divide">},
    {"STABLEHLO_ADD", "add"},
    {"STABLEHLO_SUBTRACT", "subtract"},
    {"STABLEHLO_MULTIPLY", "multiply"},
    {"STABLEHLO_DIVIDE", "divide"},
    {"MAXIMUM STABLEHLO_MAXIMUM", "maximum"},
    {"MINIMUM STABLEHLO_MINIMUM", "minimum"},
    {"POW STABLEHLO_POWER", "pow"},
    {"FLOOR_DIV", "floordiv"},
    {"FLOOR_MOD", "floormod"},
    {"SQUARED_DIFFERENCE", "squaredsubtract"},
    {"ADD_N", "mergeadd"},
    {"ATAN2", "atan2"},
    {"BITWISE_XOR", "bitwise_xor"},
    {"RIGHT_SHIFT", "rshift_bits"},
    {"STABLEHLO_SHIFT_LEFT", "shift_bits"},

    {"FLOOR STABLEHLO_FLOOR", "floor"},
    {"CEIL", "ceil"},
    {"ROUND", "round"},
    {"EXP STABLEHLO_EXPONENTIAL", "exp"},
    {"LOG STABLEHLO_LOG", "log"},
    {"NEG STABLEHLO_NEGATE", "neg"},
    {"ABS STABLEHLO_ABS", "abs"},
    {"SIGN", "sign"},
    {"SIN", "sin"},
    {"COS STABLEHLO_COSINE", "cos"},
    {"SQRT", "sqrt"},
    {"RSQRT STABLEHLO_RSQRT", "rsqrt"},
    {"SQUARE", "square"},
    {"CUSTOM/FlexErf", "erf"},
    {"CUSTOM/FlexErfc", "erfc"},

    {"LOGISTIC STABLEHLO_LOGISTIC", "sigmoid"},
    {"TANH STABLEHLO_TANH", "tanh"},
    {"RELU", "relu"},
    {"RELU_N1_TO_1", Curve<Activation::ClipToOne>},
    {"RELU6", Curve<Activation::Relu6>},
    {"RELU_0_TO_1", +[](Value x) { return Clip(x, 0, 1); }},
    {"PRELU", "prelu"},
    {"LEAKY_RELU", "leaky_relu",
     [](Operation& node) { node.attrs.Set("alpha", node.Options<LeakyReluT>().alpha); }},
    {"ELU", "elu"},
    {"HARD_SWISH", "hardswish"},
    {"GELU", "gelu",
     [](Operation& node) {
       node.attrs.Set("approximate", node.Options<GeluT>().approximate ? "tanh" : "none");
     }},

    {"LESS", "less"},
    {"LESS_EQUAL", "less_equal"},
    {"GREATER", "greater"},
    {"GREATER_EQUAL", "greater_equal"},
    {"EQUAL", "equals"},
    {"NOT_EQUAL", "not_equals"},
    {"LOGICAL_OR", "boolean_or"},
    {"LOGICAL_AND", "boolean_and"},
    {"LOGICAL_NOT", "boolean_not"},
    {"SELECT", Select},
    {"SELECT_V2 STABLEHLO_SELECT", "where"},
    {"WHERE",
     +[](Value x) {
       return Transpose(Apply("nonzero", {x}), {1, 0});
     }},
    {"BUCKETIZE", Bucketized},
    {"RANDOM_UNIFORM", Drawn<"random_uniform">},
    {"RANDOM_STANDARD_NORMAL", Drawn<"random_normal">},

    {"MEAN", Reduced<"reduce_mean">},
    {"SUM", Reduced<"reduce_sum">},
    {"REDUCE_PROD", Reduced<"reduce_prod">},
    {"REDUCE_MAX", Reduced<"reduce_max">},
    {"REDUCE_MIN", Reduced<"reduce_min">},
    {"REDUCE_ANY", Reduced<"reduce_any">},
    {"REDUCE_ALL", Reduced<"reduce_all">},
    {"ARG_MAX", Position<"argmax">},
    {"ARG_MIN", Position<"argmin">},
    {"TOPK_V2", TopK},
    {"CUMSUM", "cumsum",
     [](Operation& node) {
       const auto& options = node.Options<RunningSumT>();
       node.attrs = {{"exclusive", options.exclusive}, {"reverse", options.reverse}};
     }},
    {"SEGMENT_SUM", "segment_sum"},
    {"UNSORTED_SEGMENT_SUM", "unsorted_segment_sum"},
    {"UNSORTED_SEGMENT_PROD", "unsorted_segment_prod"},
    {"UNSORTED_SEGMENT_MAX", "unsorted_segment_max"},
    {"UNSORTED_SEGMENT_MIN", "unsorted_segment_min"},

    {"RESHAPE", Reshaped},
    {"SQUEEZE", Squeezed},
    {"EXPAND_DIMS", "expand_dims"},
    {"TRANSPOSE", "transpose"},
    {"SHAPE", +[](Operation& node) { return node.AsResult(ShapeOf(node[0])); }},
    {"RANK", +[](Operation& node) { return node.AsResult(Apply("size", {ShapeOf(node[0])})); }},
    {"FILL", "fill"},
    {"ZEROS_LIKE", "zeros_like"},
    {"RANGE", "range"},
    {"TILE", "tile"},
    {"BROADCAST_TO", "broadcast_to"},
    {"BROADCAST_ARGS", "broadcast_dynamic_shape"},
    {"REVERSE_V2", "reverse"},
    {"REVERSE_SEQUENCE", "reverse_sequence",
     [](Operation& node) {
       const auto& options = node.Options<ReverseSequenceT>();
       node.attrs = {{"time_axis", options.time_axis}, {"batch_axis", options.batch_axis}};
     }},

    {"CONCATENATION",
     +[](Operation& node) {
       const auto& options = node.Options<JoinT>();
       return Activated(
           Concat(node.Operands(std::max<size_t>(node.inputs.size(), 1)), options.axis),
           options.activation);
     }},
    {"PACK", "stack", [](Operation& node) { node.attrs.Set("axis", node.Options<StackT>().axis); }},
    {"UNPACK", "unstack",
     [](Operation& node) { node.attrs.Set("axis", node.Options<UnstackT>().axis); }},
    {"SPLIT",
     +[](Operation& node) { return SplitEvenly(node[1], node.StoredInt(0), node.outputs.size()); }},
    {"SPLIT_V", SplitBySizes},
    {"SLICE", Sliced},
    {"STRIDED_SLICE", StridedSliced},
    {"PAD PADV2", +[](Operation& node) { return Padded(node, "constant"); }},
    {"MIRROR_PAD",
     +[](Operation& node) {
       return Padded(node, node.Options<MirrorPadT>().is_symmetric ? "symmetric" : "reflect");
     }},
    {"BATCH_TO_SPACE_ND", "batch_to_space_nd"},
    {"SPACE_TO_BATCH_ND", "space_to_batch_nd"},

    {"EMBEDDING_LOOKUP",
     +[](Value indices, Value table) {
       return Apply("gather", {table, indices});
     }},
    {"GATHER", Gathered},
    {"GATHER_ND", "gather_nd"},
    {"SCATTER_ND", Scattered},
    {"ONE_HOT", Hot},
    {"SPARSE_TO_DENSE", FromSparse},
    {"UNIQUE", Distinct},
    {"DYNAMIC_UPDATE_SLICE", UpdatedSlice},
    {"MATRIX_DIAG", "matrix_diag"},
    {"MATRIX_SET_DIAG", "matrix_set_diag"},

    {"DEQUANTIZE",
     +[](Operation& node) {
       return IsQuantized(node.Operand(0)) ? node[0] : node.AsResult(node[0]);
     }},
    {"QUANTIZE DENSIFY REAL", "identity"},
    {"CAST STABLEHLO_CONVERT", Converted},
    {"BITCAST", Reinterpreted},
    {"FAKE_QUANT", FakeQuantized},

    {"RFFT2D", Spectrum},
    {"IMAG", ImaginaryPart},
    {"COMPLEX_ABS", Magnitude},
};

}  // namespace

Rules ArrayRules() { return kRules; }

}  // namespace flatgrad::importers::tflite
