// What a primitive's rewrite works with.
#pragma once

#include "backends/cuda/code/settings.h"
#include "runtime/compile/program_builder.h"

namespace flatgrad::cuda {

using ops::Id;
using ops::Ids;
using ops::Layout;

struct Rewriter {
  Id Cast(Id x, DType dtype) const;
  // `y` broadcasts to the shape of `x`.
  Id Element(ops::ElementOp op, Id x, Id y) const;
  // `x` if it is dense and starts at a multiple of 16 bytes, and else a copy.
  Id Aligned(Id x) const;
  // The same for the layout in which its axes lie in this order.
  Id Aligned(Id x, IntSpan order) const;

  runtime::ProgramBuilder& builder;
  const Settings& settings;
};

}  // namespace flatgrad::cuda
