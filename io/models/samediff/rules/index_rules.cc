// Ops that gather, scatter and count by indices.
#include <cmath>
#include <limits>

#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// The axis is a third input or the first argument, and the indices may be the other arguments.
Value Gather(Translation& t) {
  const int64_t axis = t.Has(2) ? t.StoredInt(2) : t.Int(0, 0);
  if (!t.Has(1) && t.IntsFrom(1).empty()) Unsupported("without indices");
  Value indices = t.ListFrom(1, 1);
  if (!t.Has(1) && t.IntsFrom(1).size() == 1) indices = Reshape(indices, {});
  return Apply("gather", {t[0], indices}, {{"axis", axis}});
}

Value GatherNd(Translation& t) { return Apply("gather_nd", {t[0], t.Index(1)}); }

// The table is one input, or one input for each row. The indices come last.
Value EmbeddingLookup(Translation& t) {
  if (!t.Has(2)) return Apply("gather", {t[0], t.Index(1)});
  const size_t rows = t.input_count() - 1;
  return Apply("gather", {Apply("stack", t.Inputs(rows)), AsList(t[rows])});
}

Value Scatter(Value x, Value coordinates, Value updates, const char* reduction) {
  return Apply("scatter_nd", {x, coordinates, updates}, {{"reduction", reduction}});
}
Value Column(Value indices) { return ExpandDims(indices, -1); }
// One update for each index, in whatever shape they come: a row or a column may stand for a vector.
Value ScatterRows(Translation& t, Value x, Value updates, const char* reduction) {
  const Value indices = AsList(t[1]);
  const Value shape = Concat({ShapeOf(indices), Apply("shape_of", {x}, {{"start", 1}})}, 0);
  return Scatter(x, Column(indices), Apply("reshape", {updates, shape}), reduction);
}
template <Word kReduction>
Value Rows(Translation& t) {
  return ScatterRows(t, t[0], t[2], kReduction.text);
}
Value Negated(Value x) { return Apply("neg", {x}); }

// Combines the rows of x that share an index. Unless their count is given, the last index says it.
Value Segments(Translation& t, Value x, bool counted, const char* reduction, double start) {
  const Value count = !counted   ? Apply("reduce_max", {Cast(t[1], kInt64)}) + 1
                      : t.Has(2) ? t[2]
                                 : t.IntsConstant({t.Int(0)});
  const Value shape = Concat({AsList(count), Apply("shape_of", {x}, {{"start", 1}})}, 0);
  return Scatter(Apply("fill", {shape, Like(x, start)}), Column(t.Index(1)), x, reduction);
}
template <bool kCounted, Word kReduction, int kStart>
Value Combined(Translation& t) {
  return Segments(t, t[0], kCounted, kReduction.text, kStart);
}
template <bool kCounted, bool kRoot = false>
Value SegmentMean(Translation& t) {
  const Value sizes = Segments(t, Apply("ones_like", {t.Data(0)}), kCounted, "add", 0);
  const Value divisor = Apply("maximum", {sizes, Like(sizes, 1)});
  return Combined<kCounted, "add", 0>(t) / (kRoot ? Sqrt(divisor) : divisor);
}

// An empty segment gives 0 or, if they are counted, the dtype's most distant finite number.
Value SegmentExtreme(Translation& t, bool counted, bool largest) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const double start = largest ? -kInfinity : kInfinity;
  const Value extremes = Segments(t, t[0], counted, largest ? "max" : "min", start);
  const Value filled = Segments(t, Apply("ones_like", {t[0]}), counted, "none", 0);
  const DType dtype = t.output_type().value_or(kFloat32);
  const double most = dtype == kFloat32    ? std::numeric_limits<float>::max()
                      : dtype == kFloat16  ? 65504
                      : dtype == kBFloat16 ? 0x1.FEp127
                                           : std::numeric_limits<double>::max();
  return Where(filled, extremes, Like(t[0], counted ? std::copysign(most, start) : 0));
}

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
  return Cast(y, t.output_type().value_or(kFloat32));
}

// The length is an input or an argument, but no less than the longest sequence.
Value SequenceMask(Translation& t) {
  const Value lengths = Cast(t[0], kInt64);
  const Value given = t.Has(1) ? Cast(t[1], kInt64) : t.IntConstant(t.Int(0, 0));
  const Value longest = Apply("maximum", {Apply("reduce_max", {lengths}), given});
  return Apply("less", {Arange(longest), Column(lengths)});
}

// Labels, predictions and perhaps weights.
Value ConfusionMatrix(Translation& t) {
  const Value pairs = Apply("stack", {AsList(t[0]), AsList(t[1])}, {{"axis", 1}});
  const Value classes =
      t.IntsFrom(0).empty() ? AsList(Apply("reduce_max", {pairs}) + 1) : t.IntsConstant({t.Int(0)});
  const Value weights = t.Has(2) ? Reshape(t[2], {-1}) : Apply("ones_like", {AsList(t[0])});
  return Scatter(Apply("fill", {Concat({classes, classes}, 0), Like(weights, 0)}), pairs, weights,
                 "add");
}

// How often each place below `length` occurs, or the sum of its weights.
Value Tally(Value places, Value weights, Value length) {
  const Value kept = Apply("minimum", {AsList(places), length});
  const Value zeros = Apply("fill", {length + 1, Like(weights, 0)});
  const Value sums = Scatter(zeros, Column(kept), Reshape(weights, {-1}), "add");
  return Apply("slice", {sums, Apply("zeros_like", {length}), length});
}

// Weights, and the least and the greatest length, are optional. The lengths may be arguments.
Value BinCount(Translation& t) {
  Value length = Apply("reduce_max", {AsList(t[0])}, {{"keep_dims", true}}) + 1;
  const size_t first = t.input_count() - 2;
  const bool as_inputs = t.Has(2);
  length = Apply("maximum", {length, as_inputs ? AsList(t[first]) : t.IntsConstant({t.Int(0, 0)})});
  length = Apply("minimum", {length, as_inputs ? AsList(t[first + 1])
                                               : t.IntsConstant({t.Int(1, kMaxElements)})});
  return Tally(t[0], t.input_count() % 2 == 0 ? t[1] : Apply("ones_like", {AsList(t[0])}), length);
}

// Values, the range, and the count of bins. What is outside the range goes to the outer bins.
Value Histogram(Translation& t) {
  const Value bins = t.Has(2) ? AsList(t[2]) : t.IntsConstant({t.Int(0, 100)});
  const Values range = SplitEvenly(Cast(t[1], kFloat64), 0, 2);
  const Value scaled =
      (Cast(t[0], kFloat64) - range[0]) / (range[1] - range[0]) * Cast(bins, kFloat64);
  const Value places = Apply("clip", {AsList(scaled), t.IntConstant(0), Reshape(bins + -1, {})});
  return Tally(places, Apply("ones_like", {places}), bins);
}

Value InvertPermutation(Translation& t) {
  return Apply("scatter_elements",
               {t[0], t.Index(0), CastLike(Arange(Apply("size", {t[0]})), t[0])});
}

// The last argument is the axis, and those before it one count for all or one for each slice.
Value Repeat(Translation& t) {
  Ints counts = t.IntsFrom(0);
  if (counts.size() < 2) Unsupported("without a count");
  const int64_t axis = counts.back();
  counts.pop_back();
  const Value each = Apply("broadcast_to", {t.IntsConstant(counts), AsList(SizeAt(t[0], axis))});
  // A place's slice is the number of slices that end at or before it.
  const Value total = AsList(Apply("reduce_sum", {each}));
  const Value ends = Tally(Apply("cumsum", {each}), Apply("ones_like", {each}), total);
  return Apply("gather", {t[0], Apply("cumsum", {ends})}, {{"axis", axis}});
}

Value Rolled(Value x, Value shift, int64_t axis) {
  const Value size = SizeAt(x, axis);
  return Apply("gather", {x, Apply("floormod", {Arange(size) - shift, size})}, {{"axis", axis}});
}

// Shifts and axes as inputs, or one shift and its axes as arguments. With no axes, x counts as
// flat.
Value Roll(Translation& t) {
  const Ints axes = t.Has(1) ? t.StoredInts(2) : t.IntsFrom(1);
  if (axes.size() > kMaxRank) Unsupported("with ", axes.size(), " axes");
  if (axes.empty())
    return ReshapeLike(Rolled(Reshape(t[0], {-1}), t.IntConstant(t.Int(0)), 0), t[0]);
  const Values shifts = t.Has(1) ? SplitEvenly(AsList(t[1]), 0, axes.size())
                                 : Values(axes.size(), t.IntConstant(t.Int(0)));
  Value x = t[0];
  for (size_t index = 0; index < axes.size(); ++index) x = Rolled(x, shifts[index], axes[index]);
  return x;
}

// x with one axis in place of the first ones, which `indices` has too.
Value RowsOf(Value x, Value indices) {
  const Value rest = Apply("slice", {ShapeOf(x), ShapeOf(ShapeOf(indices)), ShapeOf(ShapeOf(x))});
  return Apply("reshape", {x, Concat({AsList(Apply("size", {indices})), rest}, 0)});
}

Values Partition(Translation& t) {
  if (t.Int(0) < 1 || t.Int(0) > std::ssize(t.arguments().output_types))
    Unsupported("with unlisted pieces");
  const Value rows = RowsOf(t[0], t[1]);
  const Value owners = AsList(t[1]);
  Values pieces;
  for (int64_t piece = 0; piece < t.Int(0); ++piece) {
    pieces.push_back(
        Apply("compress", {rows, owners == static_cast<double>(piece)}, {{"axis", 0}}));
  }
  return pieces;
}

// All the indices, and then all the data.
Value Stitch(Translation& t) {
  const size_t count = t.input_count() / 2;
  Values indices = t.Inputs(count);
  Values rows;
  for (size_t piece = 0; piece < count; ++piece) {
    rows.push_back(RowsOf(t[count + piece], indices[piece]));
    indices[piece] = AsList(indices[piece]);
  }
  const Value places = Concat(indices, 0);
  const Value data = Concat(rows, 0);
  const Value shape = Concat(
      {AsList(Apply("reduce_max", {places}) + 1), Apply("shape_of", {data}, {{"start", 1}})}, 0);
  return Scatter(Apply("fill", {shape, Like(data, 0)}), Column(places), data, "none");
}

// The distinct elements as they first occur, which of them each of x's is, and their counts.
Values Unique(Translation& t) {
  const Values results = t.ApplyAll("unique", {t[0]}, {{"sorted", false}}, 4);
  return {results[0], results[2], results[3]};
}

// The elements of x that y lacks, and their places.
Values ListDifference(Translation& t) {
  const Value kept =
      Apply("reduce_all", {Apply("not_equals", {Column(t[0]), t[1]})}, {{"axes", 1}});
  return {Apply("compress", {t[0], kept}), Reshape(Apply("nonzero", {kept}), {-1})};
}

constexpr CustomRule kCustom[] = {
    {"gather", Gather},
    {"embedding_lookup", EmbeddingLookup},
    {"gather_nd", GatherNd},
    {"scatter_nd",
     +[](Translation& t) {
       return Scatter(Apply("fill", {t[2], Like(t[1], 0)}), t[0], t[1], "add");
     }},
    {"scatter_nd_update", +[](Translation& t) { return Scatter(t[0], t[1], t[2], "none"); }},
    {"scatter_nd_add", +[](Translation& t) { return Scatter(t[0], t[1], t[2], "add"); }},
    {"scatter_nd_sub", +[](Translation& t) { return Scatter(t[0], t[1], Negated(t[2]), "add"); }},
    {"scatter_upd ScatterUpdate", Rows<"none">},
    {"scatter_add ScatterAdd", Rows<"add">},
    {"scatter_mul ScatterMul", Rows<"mul">},
    {"scatter_max ScatterMax", Rows<"max">},
    {"scatter_min ScatterMin", Rows<"min">},
    {"scatter_sub ScatterSub",
     +[](Translation& t) { return ScatterRows(t, t[0], Negated(t[2]), "add"); }},
    {"scatter_div ScatterDiv",
     +[](Translation& t) {
       return t[0] / ScatterRows(t, Apply("ones_like", {t[0]}), t[2], "mul");
     }},
    {"segment_sum", Combined<false, "add", 0>, kLast},
    {"segment_prod", Combined<false, "mul", 1>, kLast},
    {"segment_mean", SegmentMean<false>, kLast},
    {"segment_max", +[](Translation& t) { return SegmentExtreme(t, false, true); }, kLast},
    {"segment_min", +[](Translation& t) { return SegmentExtreme(t, false, false); }, kLast},
    {"unsorted_segment_sum", Combined<true, "add", 0>, kLast},
    {"unsorted_segment_prod", Combined<true, "mul", 1>, kLast},
    {"unsorted_segment_mean", SegmentMean<true>, kLast},
    {"unsorted_segment_sqrt_n", SegmentMean<true, true>, kLast},
    {"unsorted_segment_max", +[](Translation& t) { return SegmentExtreme(t, true, true); }, kLast},
    {"unsorted_segment_min", +[](Translation& t) { return SegmentExtreme(t, true, false); }, kLast},

    {"onehot", OneHot},
    {"sequence_mask", SequenceMask},
    {"confusion_matrix", ConfusionMatrix},
    {"bincount", BinCount},
    {"histogram_fixed_width", Histogram},
    {"invert_permutation InvertPermutation", InvertPermutation},
    {"repeat", Repeat},
    {"roll", Roll},
    {"dynamic_partition", Partition},
    {"dynamic_stitch", Stitch},
    {"unique unique_with_counts", Unique},
    {"listdiff", ListDifference},
};

}  // namespace

RuleTable IndexRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
