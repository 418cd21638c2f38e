// Ops that normalise, or limit a norm.
#include <algorithm>

#include "io/models/samediff/rules/axes.h"
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// What has no spread becomes 0.
Value Standardized(Value x, const Axes& axes) {
  const Value deviation = Sqrt(axes.Keeping().Reduce("reduce_variance", x));
  return Where(deviation == 0, Like(x, 0),
               (x - axes.Keeping().Reduce("reduce_mean", x)) / deviation);
}
Value Standardize(Translation& t) { return Standardized(t[0], Axes(t, 1)); }

Value LayerNorm(Translation& t) {
  const Ints channels = {t.Bool(0, true) ? 1 : -1};
  const Value y = Standardized(t[0], Axes(t, t.input_count())) * AlignTo(t[1], t[0], channels);
  return t.Has(2) ? y + AlignTo(t[2], t[0], channels) : y;
}

// x, shrunk so that its norm is at most the limit.
Value Limited(Value x, Value norm, Value limit) {
  return Where(Apply("greater", {norm, limit}), x * limit / norm, x);
}

Value ClipByNorm(Translation& t) {
  return Limited(t[0], Axes(t, 2).Keeping().Reduce("reduce_norm2", t[0]), t.RealFrom(1, 0, t[0]));
}

// The norm is divided by the number of its elements.
Value ClipByAverageNorm(Translation& t) {
  const Value norm = Axes(t, 2).Keeping().Reduce("reduce_norm2", t[0]);
  const Value count = CastLike(Apply("size", {t[0]}) / Apply("size", {norm}), norm);
  return Limited(t[0], norm / count, t.RealFrom(1, 0, t[0]));
}

// Gives each input, and then the norm of them all.
Values ClipByGlobalNorm(Translation& t) {
  Values results = t.Inputs(t.input_count());
  Values squares;
  for (const Value x : results) squares.push_back(Apply("reduce_sqnorm", {x}));
  const Value norm = Sqrt(Apply("mergeadd", squares));
  for (Value& x : results) x = Limited(x, norm, Like(norm, t.Real(0)));
  results.push_back(norm);
  return results;
}

// x, mean and variance, then a scale and an offset if the first two arguments announce them. The
// other arguments are the axes that these run along.
Value BatchNormWith(Translation& t, Value (*statistic)(Value x, Value given, bool variance)) {
  const Ints axes = t.IntsFrom(2).empty() ? Ints{-1} : t.IntsFrom(2);
  const auto along = [&](size_t input) { return AlignTo(t[input], t[0], axes); };
  const Value variance = statistic(t[0], along(2), true);
  Value factor = Apply("rsqrt", {variance + t.Real(0)});
  if (t.Int(0) != 0) factor = factor * along(3);
  const Value y = (t[0] - statistic(t[0], along(1), false)) * factor;
  return t.Int(1) != 0 ? y + along(t.Int(0) != 0 ? 4 : 3) : y;
}

Value BatchNorm(Translation& t) {
  if (t.IntsFrom(2).size() > 1)
    return BatchNormWith(t, [](Value, Value given, bool) { return given; });
  size_t next = 3;
  const Value scale = t.Int(0) != 0 ? t[next++] : Value();
  const Value offset = t.Int(1) != 0 ? t[next] : Value();
  return Apply("batch_norm", {t[0], scale, offset, t[1], t[2]},
               {{"axis", t.Int(2, -1)}, {"epsilon", t.Real(0)}});
}

// The backward op takes the statistics to be those of the batch: this has the given one's value,
// and the gradient of the batch's own.
Value AsOfBatch(Value x, Value given, bool variance) {
  const Value count = CastLike(Apply("size", {x}) / Apply("size", {given}), x);
  Value own = Apply("sum_like", {x, given}) / count;
  if (variance) own = Apply("sum_like", {Apply("square", {x - own}), given}) / count;
  return Apply("stop_gradient", {given}) + (own - Apply("stop_gradient", {own}));
}

// The arguments say whether channels come first, and whether to use the batch's own statistics,
// which are then the other two outputs.
Values FusedBatchNorm(Translation& t) {
  constexpr double kLeastEpsilon = 1.001e-5;
  const int64_t axis = t.Int(0) != 0 ? 1 : 3;
  const Attrs attrs = {{"axis", axis}, {"epsilon", std::max(t.Real(0, 1e-3), kLeastEpsilon)}};
  if (t.Int(1) == 0) {
    const Value zeros = Apply("zeros_like", {t[1]});
    return {Apply("batch_norm", t.Inputs(5), attrs), zeros, zeros};
  }
  t.IgnoreOtherInputs();
  const Ints axes = axis == 1 ? Ints{0, 2, 3} : Ints{0, 1, 2};
  const Value mean = Apply("reduce_mean", {t[0]}, {{"axes", axes}});
  const Value variance = Apply("reduce_variance", {t[0]}, {{"axes", axes}});
  const Value count = CastLike(Apply("size", {t[0]}) / Apply("size", {mean}), mean);
  return {Apply("batch_norm", {t[0], t[1], t[2], mean, variance}, attrs), mean,
          variance * count / Apply("maximum", {count + -1, Like(count, 1)})};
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

constexpr CustomRule kCustom[] = {
    {"standardize", Standardize, kLast},
    {"layer_norm", LayerNorm, kLast},
    {"clipbynorm", ClipByNorm, kLast},
    {"clipbyavgnorm", ClipByAverageNorm, kLast},
    {"clip_by_global_norm", ClipByGlobalNorm},
    {"batchnorm batchnorm_new", BatchNorm},
    {"batchnorm_bp", +[](Translation& t) { return BatchNormWith(t, AsOfBatch); }, kLast},
    {"fused_batch_norm", FusedBatchNorm},
    {"lrn", LocalResponse, kLast},
};

}  // namespace

RuleTable NormRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
