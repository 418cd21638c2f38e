// The axes of a reduction, wherever its node keeps them. Internal.
#pragma once

#include "io/models/samediff/rules/translation.h"

namespace flatgrad::importers::samediff {

class Axes {
 public:
  // Those in that input if there is one, and else in the arguments. None means all, but to a
  // legacy reduction an empty input means none.
  Axes(Translation& t, size_t input);

  bool all() const { return list_.empty() && !computed_; }
  Axes Keeping(bool keep = true) const;  // The same, but the axes stay with size 1, or do not.
  Value Reduce(absl::string_view op, Value x, Attrs attrs = {}) const;
  Values ReduceAll(absl::string_view op, Value x, Attrs attrs, size_t results) const;
  Value Sum(Value x) const { return Reduce("reduce_sum", x); }
  // x's shape, with size 1 on the other axes.
  Value ShapeWithin(Value x) const;
  // In that shape, each element's position in row-major order.
  Value Places(Value x) const;
  // argmax or argmin. Over several axes, the position counts through them in row-major order.
  Value Position(absl::string_view op, Value x) const;

 private:
  Ints list_;
  Value computed_;
  bool keep_;
  bool may_be_none_;
};

}  // namespace flatgrad::importers::samediff
