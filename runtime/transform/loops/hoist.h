// Moves work out of a loop's body, where it would cost time in proportion to the trip count on
// every iteration. Exporters write such loops for `x[i]` and for `rows.append(y)`. Internal.
#pragma once

#include <vector>

#include "ops/vocabulary/loop.h"

namespace flatgrad::runtime {

// Scans each captured value, view of one or list that the body indexes by the counter. The gradient
// is then written a row at a time.
void HoistReads(LoopCall& loop);

// Takes out each carried list that the body only appends or writes to. The loop collects those
// items instead, so its shapes no longer change.
class HoistedWrites {
 public:
  explicit HoistedWrites(LoopCall& loop);

  bool empty() const { return writes_.empty(); }
  // The results of the loop as it was, from those of the loop as it is now.
  ops::Exprs Restore(ops::Exprs results) const;

 private:
  struct Write {
    size_t items_place;  // Among the carried, when it was taken out.
    size_t shapes_place;
    ops::Expr items;
    ops::Expr shapes;
    bool indexed;
  };

  void TryToHoist(const Node& node, const std::vector<ValueId>& sources, LoopCall& loop);

  std::vector<Write> writes_;
};

}  // namespace flatgrad::runtime
