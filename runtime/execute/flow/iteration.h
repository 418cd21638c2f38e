// A loop as it runs. Internal.
#pragma once

#include "runtime/execute/flow/procedure.h"

namespace flatgrad::runtime {

// Refuses to start iteration `index` of a run that is cancelled or at its limit.
void CheckIteration(const ops::RunControl& control, int64_t index);

[[noreturn]] void RefuseInIteration(int64_t index, const Refusal& refusal);

// Its operands are the carried, the scanned, the captured and the limit.
class Iteration final : public Procedure {
 public:
  // Its routines. A loop without a condition has only the first.
  static constexpr size_t kBody = 0;
  static constexpr size_t kCond = 1;
  static constexpr size_t kBodyThenCond = 2;  // So that an iteration is one call.

  struct Counts {
    bool counter;
    bool cond;
    size_t carried;
    size_t scanned;
    size_t collected;
  };

  Iteration(std::vector<std::unique_ptr<Routine>> routines, const Counts& counts)
      : Procedure("loop", std::move(routines)), counts_(counts) {}

 private:
  Vars Run(Machine& machine, VarSpan operands, const Mask& wanted) const override;
  bool Starts(Machine& machine, Vars arguments) const;

  const Counts counts_;
};

}  // namespace flatgrad::runtime
