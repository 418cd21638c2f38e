// Ops that normalise, or limit a norm.
#include <algorithm>

#include "io/models/samediff/rules/axes.h"
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

Value Standardized(Value x, const Axes& axes) {
  return axes.Keeping(false).Reduce("standardize", x);
}
Value Standardize(Translation& t) { return Standardized(t[0], Axes(t, 1)); }

Value LayerNorm(Translation& t) {
  const Ints channels = {t.Bool(0, true) ? 1 : -1};
  const Value y = Standardized(t[0], Axes(t, t.input_count())) * AlignTo(t[1], t[0], channels);
  return t.Has(2) ? y + AlignTo(t[2], t[0], channels) : y;
}

// The norm is divided by the number of its elements.
Value ClipByAverageNorm(Translation& t) {
  const Value count = CastLike(Apply("reduce_prod", {Axes(t, 2).ShapeWithin(t[0])}), t[0]);
  return Apply("clipbynorm", {t[0], t.RealFrom(1, 0, t[0]) * count}, {{"axes", t.IntsFrom(0)}});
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
    {"clipbyavgnorm", ClipByAverageNorm, kLast},
    {"batchnorm batchnorm_new", BatchNorm},
    {"batchnorm_bp", +[](Translation& t) { return BatchNormWith(t, AsOfBatch); }, kLast},
    {"fused_batch_norm", FusedBatchNorm},
    {"lrn", LocalResponse, kLast},
};

}  // namespace

RuleTable NormRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
