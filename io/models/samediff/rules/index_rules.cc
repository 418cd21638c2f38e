// Ops that gather, scatter and count by indices.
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

// How often each place below `length` occurs.
Value Tally(Value places, Value length) {
  return Apply("bincount", {places, Value(), length, length});
}

// Weights, and the least and the greatest length, are optional. The lengths may be arguments.
Value BinCount(Translation& t) {
  const size_t first = t.input_count() - 2;
  return Apply("bincount", {t.Index(0), t.input_count() % 2 == 0 ? t[1] : Value(),
                            t.Has(2) ? t.Index(first) : t.IntConstant(t.Int(0, 0)),
                            t.Has(2) ? t.Index(first + 1) : t.IntConstant(t.Int(1, kMaxElements))});
}

// Values, the range, and the count of bins. What is outside the range goes to the outer bins.
Value Histogram(Translation& t) {
  const Value bins = t.Has(2) ? AsList(t[2]) : t.IntsConstant({t.Int(0, 100)});
  const Values range = SplitEvenly(Cast(t[1], kFloat64), 0, 2);
  const Value scaled =
      (Cast(t[0], kFloat64) - range[0]) / (range[1] - range[0]) * Cast(bins, kFloat64);
  const Value places = Apply("clip", {AsList(scaled), t.IntConstant(0), Reshape(bins + -1, {})});
  return Tally(Cast(places, kInt64), bins);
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
  const Value ends = Tally(Apply("cumsum", {each}), total);
  return Apply("gather", {t[0], Apply("cumsum", {ends})}, {{"axis", axis}});
}

// Shifts and axes as inputs, or one shift and perhaps its axes as arguments.
Value Roll(Translation& t) {
  if (t.Has(1)) return Apply("roll", {t[0], t.Index(1), t.Has(2) ? t.Index(2) : Value()});
  return Apply("roll", {t[0], t.IntConstant(t.Int(0)),
                        t.IntsFrom(1).empty() ? Value() : t.IntsConstant(t.IntsFrom(1))});
}

// x, the ids and each piece's upstream gradient. The second result is the ids again.
Values PartitionGradient(Translation& t) {
  return {t.ApplyAll("dynamic_partition_bp", t.Inputs(t.input_count()), {}, 2)[0], t[1]};
}

// The arguments are the operation, and then the axes and the indices, each after their count.
Value ScatterUpdate(Translation& t) {
  constexpr const char* kOperations[] = {
      "add", "subtract", "multiply", "divide", "reverse_subtract", "reverse_divide", "replace"};
  const size_t count = t.Mode(1, kMaxRank);
  return Apply("scatter_update", {t[0], t.IntsConstant(t.IntsFrom(3 + count)), t[1]},
               {{"axes", t.IntList(2, count)},
                {"operation", kOperations[t.Mode(0, std::size(kOperations))]}});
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
    {"scatter_update", ScatterUpdate},

    {"onehot", OneHot},
    {"sequence_mask", SequenceMask},
    {"bincount", BinCount},
    {"histogram_fixed_width", Histogram},
    {"invert_permutation InvertPermutation", InvertPermutation},
    {"repeat", Repeat},
    {"roll", Roll},
    {"dynamic_partition_bp", PartitionGradient},
    {"dynamic_stitch",
     +[](Translation& t) { return Apply("dynamic_stitch", t.Inputs(t.input_count())); }},
    {"unique unique_with_counts", Unique},
    {"listdiff", ListDifference},
};

}  // namespace

RuleTable IndexRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
