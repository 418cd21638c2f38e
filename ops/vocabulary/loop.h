// One use of `while` or `scan`, taken apart. Internal.
#pragma once

#include <string>

#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {

// The body takes [counter], carried, a row of each scanned, captured, and gives the carried and
// then the collected. The condition takes [counter], carried, captured.
struct LoopFunctions {
  Callee body;
  Callee cond;  // May have no function.
  bool counter = false;
};

struct LoopForm : LoopFunctions {
  ops::Expr limit;  // An int64 scalar, or none.
  ops::Exprs carried;
  ops::Exprs scanned;
  ops::Exprs captured;

  size_t first_carried() const { return counter ? 1 : 0; }  // Among the functions' inputs.
  size_t collected_count() const { return body.outputs.size() - carried.size(); }
};

}  // namespace flatgrad::runtime
