// A value that decides a shape ends a stage of a plan. If a run finds another value there, it goes
// on with another plan that shares the stages so far, and nothing is computed again. Internal.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/compile/plan.h"

namespace flatgrad::runtime {

// Work whose results have types that only running it can tell, such as a loop that collects rows
// until a condition fails. It asks for the memory of each once it knows the size.
using ReserveResult = absl::FunctionRef<std::byte*(size_t result, int64_t bytes)>;
using OpenCall = std::function<void(const std::byte* const* operands, ReserveResult reserve,
                                    const ops::RunControl& control)>;

// It never changes. Its guard, if it has one, is its last result.
struct Stage {
  Plan plan;  // With no executable if there is a call, and no result's type but the guard's.
  OpenCall call;
  StepProfile call_step;   // How a profile names the call.
  std::vector<int> slots;  // For its results.
  std::vector<Id> values;  // What those are in the program, as far as that is known.
};

// `memory.fed` holds the inputs' addresses, here and below. `run` is made on first use.
void RunStage(const Stage& stage, std::unique_ptr<PlanRun>& run, RunMemory& memory,
              const ops::RunControl& control);
// The guard that a stage has just given. It may lie in the stage's slot.
Tensor GuardOf(const Stage& stage, const RunMemory& memory);

// Runs all of a plan again and again. One thread at a time.
class StagedRun {
 public:
  explicit StagedRun(const Plan& plan);  // The plan must outlive this.

  // Runs the early stages from `first` on, until one gives another guard than the plan's. Returns
  // the index of that one, or the number of stages.
  size_t RunStages(size_t first, RunMemory& memory, const ops::RunControl& control);
  PlanRun& last() { return last_; }

 private:
  const Plan& plan_;
  std::vector<std::unique_ptr<PlanRun>> early_;
  PlanRun last_;
};

// Times the steps of all stages, in runs of about `seconds`.
Profile Measure(const Plan& plan, absl::Span<const Tensor> inputs, double seconds);

}  // namespace flatgrad::runtime
