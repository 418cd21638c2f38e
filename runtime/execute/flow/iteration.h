// A loop as it runs. Internal.
#pragma once

#include "ops/vocabulary/loop.h"
#include "runtime/execute/flow/procedure.h"

namespace flatgrad::runtime {

// Its operands are the carried, the scanned, the captured and the limit.
class Iteration final : public Procedure {
 public:
  // Its routines. A loop without a condition has only the first.
  static constexpr size_t kBody = 0;
  static constexpr size_t kCond = 1;
  static constexpr size_t kBodyThenCond = 2;  // So that an iteration is one call.

  Iteration(std::vector<std::unique_ptr<Routine>> routines, Loop loop)
      : Procedure("loop", std::move(routines)), loop_(std::move(loop)) {}

 private:
  class Steps;

  Vars Run(Machine& machine, VarSpan operands, const Mask& wanted) const override;

  const Loop loop_;
};

}  // namespace flatgrad::runtime
