// Reductions, distances, scans, ranks and losses.
#include <limits>

#include "flatgrad/graph/formats/samediff/rules.h"

namespace flatgrad::samediff {
namespace {

using enum Partner;

// The axes of a reduction: those in an input, else in the arguments. None means all.
class Axes {
 public:
  Axes(Translation& t, size_t input) {
    const Arguments& arguments = t.arguments();
    keep_ = t.Bool(0, !arguments.legacy && t.Real(0, 0) != 0);
    if (!t.Has(input)) {
      list_ = arguments.legacy ? arguments.dimensions : t.IntsFrom(0);
    } else if (arguments.operands[input].stored) {
      list_ = t.StoredInts(input);
    } else {
      computed_ = t[input];
    }
    if (list_ == Ints{std::numeric_limits<int32_t>::max()}) list_.clear();
  }

  Axes Kept() const {
    Axes kept = *this;
    kept.keep_ = true;
    return kept;
  }

  Value Reduce(absl::string_view op, Value x, Attrs attrs = {}) const {
    if (!list_.empty()) attrs.Set("axes", list_);
    if (keep_) attrs.Set("keep_dims", true);
    return Apply(op, {x, computed_}, std::move(attrs));
  }
  Value Sum(Value x) const { return Reduce("reduce_sum", x); }

  // Over all axes, the position counts through all of x.
  Value Position(absl::string_view op, Value x) const {
    if (computed_ || list_.size() > 1) Unsupported("over several or computed axes");
    if (list_.empty()) return Apply(op, {Reshape(x, {-1})}, {{"keepdims", false}});
    return Apply(op, {x}, {{"axis", list_[0]}, {"keepdims", keep_}});
  }

 private:
  Ints list_;
  Value computed_;
  bool keep_ = false;
};

constexpr char kSum[] = "reduce_sum";
constexpr char kMean[] = "reduce_mean";
constexpr char kMax[] = "reduce_max";
constexpr char kMin[] = "reduce_min";
constexpr char kProduct[] = "reduce_prod";
constexpr char kNorm1[] = "reduce_norm1";
constexpr char kNorm2[] = "reduce_norm2";
constexpr char kSquaredNorm[] = "reduce_sqnorm";
constexpr char kLogSumExp[] = "reduce_logsumexp";
constexpr char kAll[] = "reduce_all";
constexpr char kAny[] = "reduce_any";
constexpr char kArgMax[] = "argmax";
constexpr char kArgMin[] = "argmin";
constexpr char kCumulativeSum[] = "cumsum";
constexpr char kCumulativeProduct[] = "cumprod";

Value Same(Value x) { return x; }
Value Abs(Value x) { return Apply("abs", {x}); }
Value Sqrt(Value x) { return Apply("sqrt", {x}); }
Value IsNan(Value x) { return Apply("isnan", {x}); }
Value IsInfinite(Value x) { return Apply("isinf", {x}); }
Value IsZero(Value x) { return Cast(x == 0, kInt64); }
Value IsNotZero(Value x) { return 1 - IsZero(x); }
Value Surprise(Value x) { return -1 * x * Apply("log", {x}); }

template <const char* kOp, Value (*kTerm)(Value) = Same>
Value Reduce(Translation& t) {
  return Axes(t, 1).Reduce(kOp, kTerm(t.Data(0)));
}

template <const char* kOp, Value (*kTerm)(Value) = Same>
Value Position(Translation& t) {
  return Axes(t, 1).Position(kOp, kTerm(t[0]));
}

Value Variance(Translation& t) {
  const std::optional<bool> corrected =
      t.arguments().legacy ? t.arguments().bias_corrected
                           : t.Bool(1, t.arguments().bools.empty() && t.Real(1, 0) != 0);
  if (!corrected) Unsupported("without the property biasCorrected");
  return Axes(t, 1).Reduce("reduce_variance", t.Data(0), {{"correction", *corrected ? 1 : 0}});
}
Value Deviation(Translation& t) { return Sqrt(Variance(t)); }
Values Moments(Translation& t) {
  return {Reduce<kMean>(t), Axes(t, 1).Reduce("reduce_variance", t.Data(0))};
}

// What has no spread becomes 0.
Value Standardized(Value x, const Axes& axes) {
  const Value deviation = Sqrt(axes.Kept().Reduce("reduce_variance", x));
  return Where(deviation == 0, Like(x, 0), (x - axes.Kept().Reduce(kMean, x)) / deviation);
}
Value Standardize(Translation& t) { return Standardized(t[0], Axes(t, 1)); }

Value LayerNorm(Translation& t) {
  const Ints channels = {t.Bool(0, true) ? 1 : -1};
  const Value y = Standardized(t[0], Axes(t, t.input_count())) * AlignTo(t[1], t[0], channels);
  return t.Has(2) ? y + AlignTo(t[2], t[0], channels) : y;
}

Value ClipByNorm(Translation& t) {
  const Value limit = t.Has(1) ? CastLike(t[1], t[0]) : Like(t[0], t.Real(0));
  const Value norm = Axes(t, 2).Kept().Reduce(kNorm2, t[0]);
  return Where(Apply("greater", {norm, limit}), t[0] * limit / norm, t[0]);
}

Value Dot(Translation& t) { return Axes(t, 2).Sum(t.Data(0) * t.Data(1)); }
template <const char* kOp>
Value Distance(Translation& t) {
  return Axes(t, 2).Reduce(kOp, t.Data(0) - t.Data(1));
}
Value Cosine(Translation& t) {
  const Axes axes(t, 2);
  return Dot(t) / (axes.Reduce(kNorm2, t.Data(0)) * axes.Reduce(kNorm2, t.Data(1)));
}
Value Jaccard(Translation& t) {
  const Axes axes(t, 2);
  const Values both = {t.Data(0), t.Data(1)};
  return 1 - axes.Sum(Apply("minimum", both)) / axes.Sum(Apply("maximum", both));
}

// The arguments are: exclusive, reverse, and the axis. Without one the scan runs through all of x.
template <const char* kOp>
Value Cumulative(Translation& t) {
  const Attrs attrs = {{"exclusive", t.Int(0) == 1}, {"reverse", t.Int(1) == 1}};
  if (t.Has(1) || !t.IntsFrom(2).empty()) return Apply(kOp, {t[0], t.ListFrom(1, 2)}, attrs);
  return Apply("reshape", {Apply(kOp, {Reshape(t[0], {-1})}, attrs), Apply("shape_of", {t[0]})});
}

Values TopK(Translation& t) {
  if (!t.Bool(0, true)) Unsupported("unsorted");
  if (!t.Has(1) && !t.IntsFrom(1).empty()) Unsupported("with the arguments of an older libnd4j");
  return t.ApplyAll("top_k", {t[0], t.IfAny(1)}, {{"k", t.Int(0, 1)}}, 2);
}

// Inputs are predictions, weights and labels, and the first argument is the reduction.
Value Loss(Translation& t, absl::string_view op, Attrs attrs = {}) {
  constexpr const char* kReductions[] = {"none", "sum", "by_weight", "by_count"};
  attrs.Set("reduction", kReductions[t.Mode(0, 4)]);
  return Apply(op, t.Inputs(3), std::move(attrs));
}

Value DenseEntropy(Translation& t) {
  const int64_t axis = t.Int(0, -1);
  const Value terms = Apply("chain", {t.Data(1), Apply("log_softmax", {t[0]}, {{"axis", axis}})});
  return -1 * Apply(kSum, {terms}, {{"axes", axis}});
}

// The labels come first.
Value SparseEntropy(Translation& t) {
  const Value labels = Apply("expand_dims", {t[0]}, {{"axes", -1}});
  const Value chosen =
      Apply("gather_elements", {Apply("log_softmax", {t[1]}), labels}, {{"axis", -1}});
  return -1 * Apply("squeeze", {chosen}, {{"axes", -1}});
}

constexpr CustomRule kCustom[] = {
    {"reduce_sum", Reduce<kSum>, kSecond},
    {"reduce_mean", Reduce<kMean>, kSecond},
    {"reduce_max", Reduce<kMax>, kSecond},
    {"reduce_min", Reduce<kMin>, kSecond},
    {"reduce_prod", Reduce<kProduct>, kSecond},
    {"reduce_norm1", Reduce<kNorm1>, kSecond},
    {"reduce_norm2", Reduce<kNorm2>, kSecond},
    {"reduce_sqnorm", Reduce<kSquaredNorm>, kSecond},
    {"reduce_norm_max", Reduce<kMax, Abs>, kSecond},
    {"reduce_logsumexp", Reduce<kLogSumExp>},
    {"reduce_variance", Variance, kSecond},
    {"reduce_stdev", Deviation, kSecond},
    {"moments", Moments},
    {"standardize", Standardize, kLast},
    {"layer_norm", LayerNorm, kLast},
    {"clipbynorm", ClipByNorm, kLast},
    {"zero_fraction", +[](Value x) { return CastLike(Apply(kMean, {Cast(x == 0, kFloat64)}), x); }},
    {"argmax", Position<kArgMax>},
    {"argmin", Position<kArgMin>},
    {"argamax", Position<kArgMax, Abs>},
    {"argamin", Position<kArgMin, Abs>},
    {"top_k", TopK},
    {"cumsum", Cumulative<kCumulativeSum>, kLast},
    {"cumprod", Cumulative<kCumulativeProduct>, kLast},

    {"l2_loss", +[](Value x) { return 0.5 * Apply(kSquaredNorm, {x}); }},
    {"log_loss",
     +[](Translation& t) {
       return Loss(t, "log_loss", {{"epsilon", t.Real(0)}});
     },
     kLoss},
    {"absolute_difference_loss",
     +[](Translation& t) { return Loss(t, "absolute_difference_loss"); }, kLoss},
    {"mean_sqerr_loss", +[](Translation& t) { return Loss(t, "mean_sqerr_loss"); }, kLoss},
    {"hinge_loss", +[](Translation& t) { return Loss(t, "hinge_loss"); }, kLoss},
    {"huber_loss",
     +[](Translation& t) {
       return Loss(t, "huber_loss", {{"delta", t.Real(0)}});
     },
     kLoss},
    {"sigm_cross_entropy_loss",
     +[](Translation& t) {
       return Loss(t, "sigm_cross_entropy_loss", {{"smoothing", t.Real(0)}});
     },
     kLoss},
    {"softmax_cross_entropy_loss",
     +[](Translation& t) {
       return Loss(t, "softmax_cross_entropy_loss", {{"smoothing", t.Real(0)}});
     },
     kLoss},
    {"log_poisson_loss",
     +[](Translation& t) {
       return Loss(t, "log_poisson_loss", {{"full", t.Int(1, 0) != 0}});
     },
     kLoss},
    {"cosine_distance_loss",
     +[](Translation& t) {
       return Loss(t, "cosine_distance_loss", {{"axis", t.Int(1)}});
     },
     kLoss},
    {"softmax_cross_entropy_loss_with_logits", DenseEntropy, kLoss},
    {"sparse_softmax_cross_entropy_loss_with_logits", SparseEntropy},
    {"sparse_softmax_cross_entropy_loss_with_logits_grad",
     +[](Translation& t) {
       const Value slope = Apply("softmax", {t[1]});
       const Value labels = Apply("expand_dims", {t[0]}, {{"axes", -1}});
       const Value ones = CastLike(Apply("ones_like", {labels}), slope);
       return Apply("scatter_elements", {slope, labels, -1 * ones},
                    {{"axis", -1}, {"reduction", "add"}});
     }},
};

constexpr OpType kFloat = OpType::ReduceFloat;
constexpr OpType kSame = OpType::ReduceSame;

constexpr LegacyRule kLegacy[] = {
    {kFloat, 0, "reduce_mean", Reduce<kMean>},
    {kFloat, 1, "amean", Reduce<kMean, Abs>},
    {kFloat, 2, "reduce_norm1", Reduce<kNorm1>},
    {kFloat, 3, "reduce_norm2", Reduce<kNorm2>},
    {kFloat, 4, "reduce_norm_max", Reduce<kMax, Abs>},
    {kFloat, 7, "reduce_sqnorm", Reduce<kSquaredNorm>},
    {kFloat, 8, "entropy", Reduce<kSum, Surprise>},
    {kFloat, 9, "logentropy",
     +[](Translation& t) { return Apply("log", {Reduce<kSum, Surprise>(t)}); }},
    {kFloat, 11, "logsumexp", Reduce<kLogSumExp>},
    {kSame, 0, "reduce_sum", Reduce<kSum>},
    {kSame, 1, "reduce_max", Reduce<kMax>},
    {kSame, 2, "reduce_min", Reduce<kMin>},
    {kSame, 3, "reduce_prod", Reduce<kProduct>},
    {kSame, 4, "asum", Reduce<kNorm1>},
    {kSame, 5, "amax", Reduce<kMax, Abs>},
    {kSame, 6, "amin", Reduce<kMin, Abs>},
    {OpType::ReduceLong, 0, "countNonZero", Reduce<kSum, IsNotZero>},
    {OpType::ReduceLong, 1, "countZero", Reduce<kSum, IsZero>},
    {OpType::ReduceBool, 0, "any", Reduce<kAny>},
    {OpType::ReduceBool, 1, "all", Reduce<kAll>},
    {OpType::ReduceBool, 4, "hasNaNs", Reduce<kAny, IsNan>},
    {OpType::ReduceBool, 5, "hasInfs", Reduce<kAny, IsInfinite>},
    {OpType::SummaryStats, 0, "var", Variance},
    {OpType::SummaryStats, 1, "std", Deviation},
    {OpType::IndexReduce, 0, "imax", Position<kArgMax>},
    {OpType::IndexReduce, 1, "imin", Position<kArgMin>},
    {OpType::IndexReduce, 2, "iamax", Position<kArgMax, Abs>},
    {OpType::IndexReduce, 3, "iamin", Position<kArgMin, Abs>},
    {OpType::Reduce3, 0, "manhattan", Distance<kNorm1>},
    {OpType::Reduce3, 1, "euclidean", Distance<kNorm2>},
    {OpType::Reduce3, 2, "cosinesimilarity", Cosine},
    {OpType::Reduce3, 3, "dot", Dot},
    {OpType::Reduce3, 5, "cosinedistance", +[](Translation& t) { return 1 - Cosine(t); }},
    {OpType::Reduce3, 6, "jaccarddistance", Jaccard},
};

}  // namespace

absl::Span<const CustomRule> ReductionRules() { return kCustom; }
absl::Span<const LegacyRule> LegacyReductionRules() { return kLegacy; }

}  // namespace flatgrad::samediff
