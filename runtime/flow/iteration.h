// A loop as it runs. Internal.
#pragma once

#include "flatgrad/runtime/flow/procedure.h"

namespace flatgrad::runtime {

// Refuses to start iteration `index` of a run that is cancelled or at its limit.
void CheckIteration(const ops::RunControl& control, int64_t index);

[[noreturn]] void RefuseInIteration(int64_t index, const Refusal& refusal);

// Its operands are the carried, the scanned, the captured, the limit and whether to start. Its one
// routine is the body, followed by the condition for the next iteration if there is one.
class Iteration final : public Procedure {
 public:
  struct Counts {
    bool counter;
    bool cond;
    size_t carried;
    size_t scanned;
    size_t collected;
  };

  Iteration(std::vector<std::unique_ptr<Routine>> step, const Counts& counts)
      : Procedure("loop", std::move(step)), counts_(counts) {}

 private:
  Vars Run(Machine& machine, VarSpan operands, const Mask& wanted) const override;

  const Counts counts_;
};

}  // namespace flatgrad::runtime
