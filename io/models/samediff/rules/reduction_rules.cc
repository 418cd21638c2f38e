// Reductions, distances, scans and ranks.
#include <numbers>

#include "io/models/samediff/rules/axes.h"
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

Value Same(Value x) { return x; }
Value IsNan(Value x) { return Apply("isnan", {x}); }
Value IsInfinite(Value x) { return Apply("isinf", {x}); }
Value IsZero(Value x) { return Cast(x == 0, kInt64); }
Value IsNotZero(Value x) { return 1 - IsZero(x); }
Value Surprise(Value x) { return -1 * x * Apply("log", {x}); }

template <Word kOp, Value (*kTerm)(Value) = Same>
Value Reduce(Translation& t) {
  return Axes(t, 1).Reduce(kOp.text, kTerm(t.Data(0)));
}

template <Word kOp, Value (*kTerm)(Value) = Same>
Value Position(Translation& t) {
  const Axes axes(t, 1);
  // Without axes, the custom op gives a scalar even if it is to keep them.
  return (axes.all() && !t.arguments().legacy ? axes.Keeping(false) : axes)
      .Position(kOp.text, kTerm(t[0]));
}

Value Entropy(Translation& t) { return Reduce<"reduce_sum", Surprise>(t); }

Value Variance(Translation& t) {
  const std::optional<bool> corrected =
      t.arguments().legacy ? t.arguments().bias_corrected
                           : t.Bool(1, t.arguments().bools.empty() && t.Real(1, 0) != 0);
  if (!corrected) Unsupported("without the property biasCorrected");
  const Axes axes(t, 1);
  const Value x = t.Data(0);
  const Value variance = axes.Reduce("reduce_variance", x);
  if (!*corrected) return variance;
  // That of a single element stays 0.
  const Value count = Cast(Apply("reduce_prod", {axes.ShapeWithin(x)}), kFloat64);
  return variance * CastLike(count / Apply("maximum", {count + -1, Like(count, 1)}), x);
}
Value Deviation(Translation& t) { return Sqrt(Variance(t)); }
Values Moments(Translation& t) { return Axes(t, 1).ReduceAll("moments", t.Data(0), {}, 2); }

// The real chooses Frobenius's norm, Euclid's, or the 1-, 2- or infinity-norm.
Value Norm(Translation& t) {
  const double mode = t.Real(0);
  const Axes axes = Axes(t, 1).Keeping(false);
  if (mode == 4) return axes.Reduce("reduce_max", Abs(t.Data(0)));
  if (mode != 0 && mode != 1 && mode != 2 && mode != 3) Unsupported("in mode ", mode);
  return axes.Reduce(mode == 2 ? "reduce_norm1" : "reduce_norm2", t.Data(0));
}

// From a count, a sum and a sum of squares, which may be those of x less a shift.
Values NormalizeMoments(Translation& t) {
  const Value count = CastLike(t[0], t.Data(1));
  const Value mean = t.Data(1) / count;
  return {mean + t.Real(0, 0), t.Data(2) / count - mean * mean};
}

Values SufficientStatistics(Translation& t) {
  if (t.Has(2)) Unsupported("with a shift");
  const Axes axes = Axes(t, 1).Keeping(false);
  const Value sum = axes.Sum(t.Data(0));
  return {CastLike(Apply("size", {t[0]}) / Apply("size", {sum}), sum), sum,
          axes.Reduce("reduce_sqnorm", t.Data(0))};
}

Value ReductionShape(Translation& t) {
  if (t.Bool(1)) Unsupported("in the old format");
  return ShapeOf(Axes(t, 1).Sum(Apply("fill", {t[0]})));
}

// 1 at the first maximum over the axes, and 0 elsewhere.
Value IsMax(Translation& t) {
  const Axes axes = Axes(t, 1).Keeping();
  return CastLike(Apply("equals", {axes.Places(t[0]), axes.Position("argmax", t[0])}), t[0]);
}

// The second operand of a distance has as many elements as x, or as go into one result.
Value Other(Translation& t) {
  const Value x = t[0];
  const Value whole = Apply("equals", {Apply("size", {x}), Apply("size", {t[1]})});
  return Apply("reshape", {t.Data(1), Where(whole, ShapeOf(x), Axes(t, 2).ShapeWithin(x))});
}

Value Dot(Translation& t) { return Axes(t, 2).Sum(t.Data(0) * Other(t)); }
template <Word kOp>
Value Distance(Translation& t) {
  return Axes(t, 2).Reduce(kOp.text, t.Data(0) - Other(t));
}
Value Cosine(Translation& t) {
  const Axes axes(t, 2);
  return Dot(t) / (axes.Reduce("reduce_norm2", t.Data(0)) * axes.Reduce("reduce_norm2", Other(t)));
}
Value Jaccard(Translation& t) {
  const Axes axes(t, 2);
  const Values both = {t.Data(0), Other(t)};
  return 1 - axes.Sum(Apply("minimum", both)) / axes.Sum(Apply("maximum", both));
}
// The share of the elements that differ.
Value Hamming(Translation& t) {
  const Value x = t.Data(0);
  return Axes(t, 2).Reduce("reduce_mean", CastLike(Apply("not_equals", {x, Other(t)}), x));
}

// The arguments are: exclusive, reverse, and the axes, through which the scan runs in row-major
// order. Without any it runs through all of x.
template <Word kOp>
Value Cumulative(Translation& t) {
  Attrs attrs = {{"exclusive", t.Int(0) == 1}, {"reverse", t.Int(1) == 1}};
  const Value x = t[0];
  if (!t.Has(1) && t.IntsFrom(2).empty())
    return ReshapeLike(Apply(kOp.text, {Reshape(x, {-1})}, attrs), x);
  if (!t.Has(1) && t.IntsFrom(2).size() == 1) return Apply(kOp.text, {x, t.ListFrom(1, 2)}, attrs);
  const Value listed = IsListed(x, t.ListFrom(1, 2));
  const Value others = Apply("boolean_not", {listed});
  const auto only = [](Value list, Value kept) { return Apply("compress", {list, kept}); };
  const Value axes = Arange(Apply("size", {listed}));
  const Value order = Concat({only(axes, others), only(axes, listed)}, 0);
  const Value moved = Apply("transpose", {x, order});
  const Value sizes = Apply("stack", {Apply("reduce_prod", {only(ShapeOf(x), others)}),
                                      Apply("reduce_prod", {only(ShapeOf(x), listed)})});
  attrs.Set("axis", 1);
  const Value scanned =
      ReshapeLike(Apply(kOp.text, {Apply("reshape", {moved, sizes})}, attrs), moved);
  return Apply("transpose", {scanned, Apply("scatter_elements", {axes, order, axes})});
}

// Unless they are to be sorted, they come in the order of their places.
Values TopK(Translation& t) {
  if (!t.Has(1) && !t.IntsFrom(1).empty()) Unsupported("with the arguments of an older libnd4j");
  const Value count = t.Has(1) ? t.Index(1) : Value();
  Values best = t.ApplyAll("top_k", {t[0], count}, {{"k", t.Int(0, 1)}}, 2);
  if (t.Bool(0, true)) return best;
  const Value places =
      t.ApplyAll("top_k", {best[1], count}, {{"k", t.Int(0, 1)}, {"largest", false}}, 2)[0];
  return {Apply("gather_elements", {t[0], places}, {{"axis", -1}}), places};
}

Value InTopK(Translation& t) {
  const Value own = Apply("gather_elements", {t[0], Reshape(t.Index(1), {-1, 1})}, {{"axis", 1}});
  const Value better =
      Apply("reduce_sum", {Cast(Apply("greater", {t[0], own}), kInt64)}, {{"axes", 1}});
  return Apply("less", {better, t.ListFrom(2)});
}

constexpr CustomRule kCustom[] = {
    {"reduce_sum", Reduce<"reduce_sum">, kBetween},
    {"reduce_mean", Reduce<"reduce_mean">, kBetween},
    {"reduce_max", Reduce<"reduce_max">, kBetween},
    {"reduce_min", Reduce<"reduce_min">, kBetween},
    {"reduce_prod", Reduce<"reduce_prod">, kBetween},
    {"reduce_norm1", Reduce<"reduce_norm1">, kBetween},
    {"reduce_norm2", Reduce<"reduce_norm2">, kBetween},
    {"reduce_sqnorm", Reduce<"reduce_sqnorm">, kBetween},
    {"reduce_norm_max", Reduce<"reduce_max", Abs>, kBetween},
    {"reduce_logsumexp", Reduce<"reduce_logsumexp">},
    {"reduce_variance", Variance, kBetween},
    {"reduce_stdev", Deviation, kBetween},
    {"reduce_dot_bp", Dot, kBetween},
    {"norm", Norm},
    {"moments", Moments},
    {"normalize_moments", NormalizeMoments},
    {"sufficient_statistics", SufficientStatistics},
    {"evaluate_reduction_shape", ReductionShape},
    {"zero_fraction",
     +[](Value x) { return CastLike(Apply("reduce_mean", {Cast(x == 0, kFloat64)}), x); }},
    {"argmax", Position<"argmax">},
    {"argmin", Position<"argmin">},
    {"argamax", Position<"argmax", Abs>},
    {"argamin", Position<"argmin", Abs>},
    {"ismax IsMax", IsMax},
    {"top_k", TopK},
    {"in_top_k", InTopK},
    {"cumsum", Cumulative<"cumsum">, kLast},
    {"cumprod", Cumulative<"cumprod">, kLast},
};

constexpr LegacyRule kLegacy[] = {
    {OpType::ReduceFloat, 0, "reduce_mean", Reduce<"reduce_mean">},
    {OpType::ReduceFloat, 1, "amean", Reduce<"reduce_mean", Abs>},
    {OpType::ReduceFloat, 2, "reduce_norm1", Reduce<"reduce_norm1">},
    {OpType::ReduceFloat, 3, "reduce_norm2", Reduce<"reduce_norm2">},
    {OpType::ReduceFloat, 4, "reduce_norm_max", Reduce<"reduce_max", Abs>},
    {OpType::ReduceFloat, 7, "reduce_sqnorm", Reduce<"reduce_sqnorm">},
    {OpType::ReduceFloat, 8, "entropy", Entropy},
    {OpType::ReduceFloat, 9, "logentropy",
     +[](Translation& t) { return Apply("log", {Entropy(t)}); }},
    {OpType::ReduceFloat, 10, "shannonentropy",
     +[](Translation& t) { return std::numbers::log2e * Entropy(t); }},
    {OpType::ReduceFloat, 11, "logsumexp logexpsum", Reduce<"reduce_logsumexp">},
    {OpType::ReduceSame, 0, "reduce_sum", Reduce<"reduce_sum">},
    {OpType::ReduceSame, 1, "reduce_max", Reduce<"reduce_max">},
    {OpType::ReduceSame, 2, "reduce_min", Reduce<"reduce_min">},
    {OpType::ReduceSame, 3, "reduce_prod", Reduce<"reduce_prod">},
    {OpType::ReduceSame, 4, "asum", Reduce<"reduce_norm1">},
    {OpType::ReduceSame, 5, "amax", Reduce<"reduce_max", Abs>},
    {OpType::ReduceSame, 6, "amin", Reduce<"reduce_min", Abs>},
    {OpType::ReduceLong, 0, "countNonZero", Reduce<"reduce_sum", IsNotZero>},
    {OpType::ReduceLong, 1, "countZero", Reduce<"reduce_sum", IsZero>},
    {OpType::ReduceBool, 0, "any", Reduce<"reduce_any">},
    {OpType::ReduceBool, 1, "all", Reduce<"reduce_all">},
    {OpType::ReduceBool, 4, "hasNaNs", Reduce<"reduce_any", IsNan>},
    {OpType::ReduceBool, 5, "hasInfs", Reduce<"reduce_any", IsInfinite>},
    {OpType::SummaryStats, 0, "var", Variance},
    {OpType::SummaryStats, 1, "std", Deviation},
    {OpType::IndexReduce, 0, "imax", Position<"argmax">},
    {OpType::IndexReduce, 1, "imin", Position<"argmin">},
    {OpType::IndexReduce, 2, "iamax", Position<"argmax", Abs>},
    {OpType::IndexReduce, 3, "iamin", Position<"argmin", Abs>},
    {OpType::Reduce3, 0, "manhattan", Distance<"reduce_norm1">},
    {OpType::Reduce3, 1, "euclidean", Distance<"reduce_norm2">},
    {OpType::Reduce3, 2, "cosinesimilarity", Cosine},
    {OpType::Reduce3, 3, "dot", Dot},
    {OpType::Reduce3, 5, "cosinedistance", +[](Translation& t) { return 1 - Cosine(t); }},
    {OpType::Reduce3, 6, "jaccarddistance", Jaccard},
    {OpType::Reduce3, 7, "hammingdistance", Hamming},
};

}  // namespace

RuleTable ReductionRules() { return {kCustom, kLegacy}; }

}  // namespace flatgrad::importers::samediff
