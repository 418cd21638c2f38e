#include "io/models/samediff/rules/axes.h"

#include <algorithm>
#include <limits>

#include "base/joined.h"

namespace flatgrad::importers::samediff {

Axes::Axes(Translation& t, size_t input)
    : keep_(t.Bool(0, t.arguments().legacy ? t.arguments().keep_dims : t.Real(0, 0) != 0)),
      may_be_none_(t.arguments().reduces_one) {
  const Arguments& arguments = t.arguments();
  if (!t.Has(input)) {
    list_ = arguments.legacy ? arguments.dimensions : t.IntsFrom(0);
  } else if (arguments.operands[input].stored) {
    list_ = t.StoredInts(input);
  } else {
    computed_ = t.Index(input);
  }
  if (list_ == Ints{std::numeric_limits<int32_t>::max()}) list_.clear();
  SortDistinct(list_);
}

Axes Axes::Keeping(bool keep) const {
  Axes other = *this;
  other.keep_ = keep;
  return other;
}

Value Axes::Reduce(absl::string_view op, Value x, Attrs attrs) const {
  return ReduceAll(op, x, std::move(attrs), 1)[0];
}

Values Axes::ReduceAll(absl::string_view op, Value x, Attrs attrs, size_t results) const {
  if (!list_.empty()) attrs.Set("axes", list_);
  if (keep_) attrs.Set("keep_dims", true);
  if (computed_ && may_be_none_) attrs.Set("noop_if_no_axes", true);
  return WriterOf(x).ApplyAll(op, {x, computed_}, std::move(attrs), results);
}

Value Axes::ShapeWithin(Value x) const {
  const Value kept = ShapeOf(Keeping().Sum(x));
  return ShapeOf(x) / Apply("maximum", {kept, Like(kept, 1)});
}

Value Axes::Places(Value x) const {
  const Value shape = ShapeWithin(x);
  return Apply("reshape", {Arange(Apply("reduce_prod", {shape})), shape});
}

Value Axes::Position(absl::string_view op, Value x) const {
  if (!computed_ && list_.size() == 1) {
    return Apply(op, {x}, {{"axis", list_[0]}, {"keep_dims", keep_}});
  }
  // The lowest place of a winner, where a NaN wins too.
  const Value extreme = Keeping().Reduce(op == "argmax" ? "reduce_max" : "reduce_min", x);
  const Value wins = Apply("boolean_or", {Apply("equals", {x, extreme}), Apply("isnan", {x})});
  return Reduce("reduce_min", Where(wins, Places(x), Apply("size", {x})));
}

}  // namespace flatgrad::importers::samediff
