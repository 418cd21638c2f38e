// A primitive for many items at once. Internal.
#pragma once

#include "runtime/execute/mapping/batcher.h"

namespace flatgrad::runtime {

struct PrimitiveUse {
  std::shared_ptr<const ops::Primitive> primitive;
  std::vector<Batched> operands;  // At least one is a stack.
  ops::TypeSpan results;          // Of one item.
  int64_t count;
};

// The stack of each result. Most primitives have an axis that the items can join, and so are
// emitted once. Any other, such as a new one or a user's own op, is emitted for each item.
ops::Exprs EmitForAllItems(const PrimitiveUse& use);

}  // namespace flatgrad::runtime
