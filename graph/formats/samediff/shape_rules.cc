// Ops that make, reshape, cut, join, gather and scatter.
#include <limits>

#include "flatgrad/graph/formats/samediff/container.h"
#include "flatgrad/graph/formats/samediff/rules.h"

namespace flatgrad::samediff {
namespace {

using enum Partner;

Value ShapeOf(Value x) { return Apply("shape_of", {x}); }
Value AsList(Value x) { return Reshape(Cast(x, kInt64), {-1}); }
Value SizeAt(Value x, int64_t axis) {
  return Apply("gather", {ShapeOf(x), Reshape(x.translation->IntsConstant({axis}), {})});
}

// An axis that is the first argument, or else stored as an input.
int64_t AxisFrom(Translation& t, size_t input) {
  if (t.IntsFrom(0).empty()) return t.Has(input) ? t.StoredInt(input) : 0;
  t.IfAny(input);
  return t.Int(0);
}

Values IdentityN(Translation& t) { return t.Inputs(t.input_count()); }
Values ShapesOf(Translation& t) {
  Values shapes = t.Inputs(t.input_count());
  for (Value& shape : shapes) shape = ShapeOf(shape);
  return shapes;
}

Value CastRule(Translation& t) {
  const std::optional<DType> dtype =
      t.IntsFrom(0).empty() ? t.arguments().output_types[0] : DTypeOfCode(t.Int(0));
  if (!dtype) Unsupported("to a dtype that flatgrad lacks");
  return Cast(t[0], *dtype);
}

// A first argument of -'c' or -'f' is the order in which elements are counted.
Value ReshapeRule(Translation& t) {
  const int64_t order = t.Int(0, 0);
  const size_t first = order == -'c' || order == -'f' ? 1 : 0;
  if (order != -'f')
    return t.Has(1) ? Apply("reshape", t.Inputs(2)) : Reshape(t[0], t.IntsFrom(first));
  const Value backward = Apply("reverse", {t.ListFrom(1, first)});
  return Apply("transpose", {Apply("reshape", {Apply("transpose", {t[0]}), backward})});
}

// x, and a list that is an input or the arguments, as our op takes them too.
Value WithList(Translation& t, absl::string_view op, absl::string_view attribute) {
  return t.Has(1) ? Apply(op, t.Inputs(2)) : Apply(op, {t[0]}, {{attribute, t.IntsFrom(0)}});
}

Value ExpandDims(Translation& t) {
  if (t.IntsFrom(0).empty()) return Apply("expand_dims", t.Inputs(2));
  return Apply("expand_dims", {t[0]}, {{"axes", AxisFrom(t, 1)}});
}

Value ConcatRule(Translation& t) {
  if (!t.Bool(0) || !t.Has(1)) return Concat(t.Inputs(t.input_count()), t.Int(0));
  return Concat(t.Inputs(t.input_count() - 1), t.StoredInt(t.input_count() - 1));
}

Value Stack(Translation& t) {
  return Apply("stack", t.Inputs(t.input_count()), {{"axis", t.Int(0, 0)}});
}
Values Unstack(Translation& t) {
  return t.ApplyAll("unstack", {t[0]}, {{"axis", t.Int(0)}}, t.output_count());
}

// The axis is the second argument, or a scalar input before or after x.
Values Split(Translation& t) {
  if (t.Int(0) != static_cast<int64_t>(t.output_count())) Unsupported("with unlisted pieces");
  size_t input = 0;
  int64_t axis = 0;
  if (t.Has(1)) {
    const Tensor& first = t.arguments().operands[0].stored;
    input = first && first.size() == 1 && IsInteger(first.dtype()) ? 1 : 0;
    axis = t.StoredInt(1 - input);
  }
  return t.ApplyAll("split", {t[input]}, {{"axis", t.Int(1, axis)}}, t.output_count());
}

// One size may be -1, for the rest.
Values SplitBySizes(Translation& t) {
  const int64_t axis = AxisFrom(t, 2);
  const Value sizes = AsList(t[1]);
  const Value rest = SizeAt(t[0], axis) - (Apply("reduce_sum", {sizes}) + 1);
  return t.ApplyAll("split", {t[0], Where(sizes == -1, rest, sizes)}, {{"axis", axis}},
                    t.output_count());
}

// The lists of a slice: the inputs after x, or else equal parts of the arguments from `first` on.
Values SliceLists(Translation& t, size_t first, size_t lists) {
  const size_t length = t.IntsFrom(first).size() / lists;
  Values values;
  for (size_t list = 0; list < lists; ++list) {
    values.push_back(t.Has(1) ? t.IfAny(1 + list)
                              : t.IntsConstant(t.IntList(first + list * length, length)));
  }
  if (!values[1]) Unsupported("without input 2");
  return values;
}

// Starts and sizes, of which -1 is the rest.
Value Slice(Translation& t) {
  const Values lists = SliceLists(t, 0, 2);
  const Value starts = AsList(lists[0]);
  const Value sizes = AsList(lists[1]);
  return Apply("slice", {t[0], starts, Where(sizes == -1, ShapeOf(t[0]), starts + sizes)});
}

Value StridedSlice(Translation& t) {
  const Values lists = SliceLists(t, 5, 3);
  return Apply("strided_slice", {t[0], lists[0], lists[1], lists[2]},
               {{"begin_mask", t.Int(0)},
                {"ellipsis_mask", t.Int(1)},
                {"end_mask", t.Int(2)},
                {"new_axis_mask", t.Int(3)},
                {"shrink_axis_mask", t.Int(4)}});
}

// Paddings are [rank, 2], and ours list all those before first.
Value PadAs(Translation& t, int64_t mode) {
  constexpr const char* kModes[] = {"constant", "reflect", "symmetric"};
  return Apply("pad", {t[0], Apply("transpose", {t[1]}), t.IfAny(2)},
               {{"mode", kModes[mode]}, {"value", t.Real(0, 0)}});
}

Value ReverseSequence(Translation& t) {
  return Apply("reverse_sequence", t.Inputs(2),
               {{"time_axis", t.Int(0)}, {"batch_axis", t.Int(1, 0)}});
}

// The arguments are the block size, and whether channels come last.
Value MoveBlocks(Translation& t, absl::string_view op) {
  const Attrs attrs = {{"blocksize", t.Int(0)}};
  if (t.Mode(1, 2) == 0) return Apply(op, {t[0]}, attrs);
  return Transpose(Apply(op, {Transpose(t[0], {0, 3, 1, 2})}, attrs), {0, 2, 3, 1});
}
Value SquareBlocks(Translation& t, absl::string_view op) {
  return Apply(op, {t[0], t.IntsConstant({t.Int(0), t.Int(0)}), t[1]});
}

// Up to three bounds, as inputs, integers or reals: limit; start and limit; or those and a step.
Value Range(Translation& t) {
  Values bounds = t.Has(0) ? t.Inputs(std::min<size_t>(t.input_count(), 3)) : Values();
  if (bounds.empty()) {
    for (const int64_t bound : t.IntsFrom(0)) bounds.push_back(t.IntsConstant({bound}));
  }
  if (bounds.empty()) {
    for (const double bound : t.arguments().reals) bounds.push_back(t.Number(bound));
  }
  if (bounds.empty() || bounds.size() > 3) Unsupported("with ", bounds.size(), " bounds");
  if (bounds.size() == 1) bounds.insert(bounds.begin(), Like(bounds[0], 0));
  if (bounds.size() == 2) bounds.push_back(Like(bounds[0], 1));
  return Apply("range", bounds);
}

Value LinSpace(Translation& t) {
  if (!t.Bool(0, true)) Unsupported("with a step");
  return Apply("linspace", {t.Data(0), t.Data(1), t[2]});
}

Value Fill(Translation& t) { return Apply("fill", {t[0], t.Has(1) ? t[1] : t.Number(t.Real(0))}); }

// A negative index is on nowhere.
Value OneHot(Translation& t) {
  const bool depth_given = !t.IntsFrom(1).empty();
  const Value depth = depth_given ? t.IntsConstant({t.Int(1)}) : Cast(t[1], kInt64);
  t.IfAny(1);
  const Value on = t.Has(2) ? t[2] : t.Number(t.Real(0, 1));
  const Value off = CastLike(t.Has(3) ? t[3] : t.Number(t.Real(1, 0)), on);
  const Value indices = Cast(t[0], kInt64);
  const Value y = Apply("onehot",
                        {Where(indices < 0, Reshape(depth, {}), indices), depth,
                         Concat({Reshape(off, {1}), Reshape(on, {1})}, 0)},
                        {{"axis", t.Int(0, -1)}});
  return Cast(y, t.arguments().output_types[0].value_or(kFloat32));
}

Value Triangle(Value x, int64_t diagonal, bool upper) {
  return Apply("trilu", {x}, {{"k", diagonal}, {"upper", upper}});
}

// Keeps so many diagonals below and above the main one, or all where the count is negative.
Value BandPart(Translation& t) {
  const int64_t below = t.Has(1) ? t.StoredInt(1) : t.Int(0);
  const int64_t above = t.Has(1) ? t.StoredInt(2) : t.Int(1);
  const Value x = below < 0 ? t[0] : Triangle(t[0], -below, /*upper=*/true);
  return above < 0 ? x : Triangle(x, above, /*upper=*/false);
}

Value OnlyDiagonal(Value x) { return Triangle(Triangle(x, 0, true), 0, false); }
Value Trace(Value x) { return Apply("reduce_sum", {OnlyDiagonal(x)}, {{"axes", Ints{-2, -1}}}); }
Value DiagonalMatrix(Value x) {
  const Value shape = Concat({ShapeOf(x), Apply("shape_of", {x}, {{"start", -1}})}, 0);
  return OnlyDiagonal(Apply("broadcast_to", {Apply("expand_dims", {x}, {{"axes", -1}}), shape}));
}

// The axis is a third input or the first argument, and the indices may be the other arguments.
Value Gather(Translation& t) {
  const int64_t axis = t.Has(2) ? t.StoredInt(2) : t.Int(0, 0);
  if (!t.Has(1) && t.IntsFrom(1).empty()) Unsupported("without indices");
  Value indices = t.ListFrom(1, 1);
  if (!t.Has(1) && t.IntsFrom(1).size() == 1) indices = Reshape(indices, {});
  return Apply("gather", {t[0], indices}, {{"axis", axis}});
}

Value Scatter(Value x, Value coordinates, Value updates, const char* reduction) {
  return Apply("scatter_nd", {x, coordinates, updates}, {{"reduction", reduction}});
}
Value Column(Value indices) { return Apply("expand_dims", {indices}, {{"axes", -1}}); }
Value ScatterRows(Translation& t, const char* reduction) {
  return Scatter(t[0], Column(t[1]), t[2], reduction);
}
Value Negated(Value x) { return Apply("neg", {x}); }

// Combines the rows of x that share an index. Unless their count is given, the last index says it.
Value Segments(Translation& t, Value x, bool counted, const char* reduction, double start) {
  const Value count = !counted   ? Apply("reduce_max", {Cast(t[1], kInt64)}) + 1
                      : t.Has(2) ? t[2]
                                 : t.IntsConstant({t.Int(0)});
  const Value shape = Concat({AsList(count), Apply("shape_of", {x}, {{"start", 1}})}, 0);
  return Scatter(Apply("fill", {shape, Like(x, start)}), Column(t[1]), x, reduction);
}
template <bool kCounted>
Value SegmentSum(Translation& t) {
  return Segments(t, t[0], kCounted, "add", 0);
}
template <bool kCounted>
Value SegmentProduct(Translation& t) {
  return Segments(t, t[0], kCounted, "mul", 1);
}
template <bool kCounted, bool kRoot = false>
Value SegmentMean(Translation& t) {
  const Value sizes = Segments(t, Apply("ones_like", {t.Data(0)}), kCounted, "add", 0);
  const Value divisor = Apply("maximum", {sizes, Like(sizes, 1)});
  return SegmentSum<kCounted>(t) / (kRoot ? Apply("sqrt", {divisor}) : divisor);
}
// An empty segment gives 0.
Value SegmentExtreme(Translation& t, const char* reduction, double start) {
  const Value filled = Segments(t, Apply("ones_like", {t[0]}), /*counted=*/false, "none", 0);
  return Where(filled, Segments(t, t[0], /*counted=*/false, reduction, start), Like(t[0], 0));
}
constexpr double kInfinity = std::numeric_limits<double>::infinity();

constexpr CustomRule kCustom[] = {
    {"identity_n", IdentityN},
    {"cast Cast", CastRule},
    {"shape_of shape", +[](Translation& t) { return ShapeOf(t[0]); }},
    {"shapes_of shape_n", ShapesOf},
    {"size", "size"},
    {"size_at", +[](Translation& t) { return SizeAt(t[0], t.Int(0)); }},
    {"rank", +[](Value x) { return Apply("size", {ShapeOf(x)}); }},
    {"zeros_as zeroslike zeros_like", "zeros_like"},
    {"ones_as oneslike ones_like", "ones_like"},
    {"fill", Fill},
    {"range", Range},
    {"lin_space", LinSpace},
    {"onehot", OneHot},

    {"reshape", ReshapeRule},
    {"reshapeas",
     +[](Translation& t) {
       return Apply("reshape", {t[0], ShapeOf(t[1])});
     }},
    {"flatten_2d",
     +[](Translation& t) {
       return Apply("flatten", {t[0]}, {{"axis", t.Int(0)}});
     }},
    {"transpose permute", +[](Translation& t) { return WithList(t, "transpose", "permutation"); }},
    {"expand_dims", ExpandDims},
    {"squeeze", +[](Translation& t) { return WithList(t, "squeeze", "axes"); }},
    {"broadcast_to", +[](Translation& t) { return Apply("broadcast_to", t.Inputs(2)); }},
    {"tile", +[](Translation& t) { return WithList(t, "tile", "repeats"); }, kLast},
    {"reverse reverse_v2", +[](Translation& t) { return WithList(t, "reverse", "axes"); }, kLast},
    {"reverse_sequence", ReverseSequence},
    {"concat concat_v2 concatv2 ParallelConcat", ConcatRule, kLast},
    {"stack pack Pack parallel_stack", Stack},
    {"unstack unpack", Unstack},
    {"split", Split},
    {"split_v", SplitBySizes},
    {"slice", Slice, kLast},
    {"strided_slice stridedslice", StridedSlice, kSecond},
    {"pad", +[](Translation& t) { return PadAs(t, t.Mode(0, 3)); }},
    {"mirror_pad", +[](Translation& t) { return PadAs(t, 1 + t.Mode(0, 2)); }},
    {"depth_to_space", +[](Translation& t) { return MoveBlocks(t, "depth_to_space"); }},
    {"space_to_depth", +[](Translation& t) { return MoveBlocks(t, "space_to_depth"); }},
    {"space_to_batch", +[](Translation& t) { return SquareBlocks(t, "space_to_batch_nd"); }},
    {"batch_to_space", +[](Translation& t) { return SquareBlocks(t, "batch_to_space_nd"); }},
    {"space_to_batch_nd", +[](Translation& t) { return Apply("space_to_batch_nd", t.Inputs(3)); }},
    {"batch_to_space_nd", +[](Translation& t) { return Apply("batch_to_space_nd", t.Inputs(3)); }},
    {"triu", +[](Translation& t) { return Triangle(t[0], t.Int(0, 0), /*upper=*/true); }, kLast},
    {"matrix_band_part band_part", BandPart},
    {"matrix_diag", DiagonalMatrix},
    {"trace", Trace},

    {"gather", Gather},
    {"embedding_lookup", +[](Translation& t) { return Apply("gather", t.Inputs(2)); }},
    {"gather_nd", +[](Translation& t) { return Apply("gather_nd", t.Inputs(2)); }},
    {"scatter_nd",
     +[](Translation& t) {
       return Scatter(Apply("fill", {t[2], Like(t[1], 0)}), t[0], t[1], "add");
     }},
    {"scatter_nd_update", +[](Translation& t) { return Scatter(t[0], t[1], t[2], "none"); }},
    {"scatter_nd_add", +[](Translation& t) { return Scatter(t[0], t[1], t[2], "add"); }},
    {"scatter_nd_sub", +[](Translation& t) { return Scatter(t[0], t[1], Negated(t[2]), "add"); }},
    {"scatter_upd ScatterUpdate", +[](Translation& t) { return ScatterRows(t, "none"); }},
    {"scatter_add ScatterAdd", +[](Translation& t) { return ScatterRows(t, "add"); }},
    {"scatter_mul ScatterMul", +[](Translation& t) { return ScatterRows(t, "mul"); }},
    {"scatter_max ScatterMax", +[](Translation& t) { return ScatterRows(t, "max"); }},
    {"scatter_min ScatterMin", +[](Translation& t) { return ScatterRows(t, "min"); }},
    {"scatter_sub ScatterSub",
     +[](Translation& t) { return Scatter(t[0], Column(t[1]), Negated(t[2]), "add"); }},
    {"scatter_div ScatterDiv",
     +[](Translation& t) {
       return t[0] / Scatter(Apply("ones_like", {t[0]}), Column(t[1]), t[2], "mul");
     }},
    {"segment_sum", SegmentSum<false>, kLast},
    {"segment_prod", SegmentProduct<false>, kLast},
    {"segment_mean", SegmentMean<false>, kLast},
    {"segment_max", +[](Translation& t) { return SegmentExtreme(t, "max", -kInfinity); }, kLast},
    {"segment_min", +[](Translation& t) { return SegmentExtreme(t, "min", kInfinity); }, kLast},
    {"unsorted_segment_sum", SegmentSum<true>, kLast},
    {"unsorted_segment_prod", SegmentProduct<true>, kLast},
    {"unsorted_segment_mean", SegmentMean<true>, kLast},
    {"unsorted_segment_sqrt_n", SegmentMean<true, true>, kLast},
};

}  // namespace

absl::Span<const CustomRule> ShapeRules() { return kCustom; }

}  // namespace flatgrad::samediff
