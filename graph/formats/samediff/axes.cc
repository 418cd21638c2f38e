#include "flatgrad/graph/formats/samediff/axes.h"

#include <limits>

namespace flatgrad::samediff {

Axes::Axes(Translation& t, size_t input)
    : keep_(t.Bool(0, t.arguments().legacy ? t.arguments().keep_dims : t.Real(0, 0) != 0)) {
  const Arguments& arguments = t.arguments();
  if (!t.Has(input)) {
    list_ = arguments.legacy ? arguments.dimensions : t.IntsFrom(0);
  } else if (arguments.operands[input].stored) {
    list_ = t.StoredInts(input);
  } else {
    computed_ = t[input];
  }
  if (list_ == Ints{std::numeric_limits<int32_t>::max()}) list_.clear();
}

Axes Axes::Keeping(bool keep) const {
  Axes other = *this;
  other.keep_ = keep;
  return other;
}

Value Axes::Reduce(absl::string_view op, Value x, Attrs attrs) const {
  if (!list_.empty()) attrs.Set("axes", list_);
  if (keep_) attrs.Set("keep_dims", true);
  return Apply(op, {x, computed_}, std::move(attrs));
}

Value Axes::Position(absl::string_view op, Value x) const {
  if (!computed_ && list_.size() == 1) {
    return Apply(op, {x}, {{"axis", list_[0]}, {"keep_dims", keep_}});
  }
  // The lowest place of a winner, where a NaN wins too.
  const Value extreme = Keeping().Reduce(op == "argmax" ? "reduce_max" : "reduce_min", x);
  const Value wins = Apply("boolean_or", {Apply("equals", {x, extreme}), Apply("isnan", {x})});
  const Value count = Apply("size", {x});
  const Value rest = ShapeOf(x) / Apply("maximum", {ShapeOf(extreme), Like(count, 1)});
  const Value places = Apply("reshape", {Arange(Apply("reduce_prod", {rest})), rest});
  return Reduce("reduce_min", Where(wins, places, count));
}

}  // namespace flatgrad::samediff
