// The memory that one run of a plan needs, and the loop over its waves. One thread at a time may
// use an execution; work is spread over that thread's oneTBB arena. Internal.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/plans/plan.h"
#include "base/threads.h"

namespace flatgrad::runtime {

// When a step ran, in nanoseconds of the steady clock, and on which of the arena's threads.
struct StepTime {
  int64_t start_ns;
  int64_t end_ns;
  int thread;
};

// A kernel that writes a guarded value may throw this, to end the run as soon as that has changed.
struct GuardChanged {
  const std::byte* value;
};

class Execution {
 public:
  explicit Execution(const Plan& plan);  // Allocates the arena. The plan must outlive this.

  // The inputs have the plan's types, and outputs that have theirs are reused, so a warm run
  // allocates nothing. False means that a value which decided a shape has changed, and the outputs
  // mean nothing. It may refuse. `times` has room for each step, if given.
  bool Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
           const ops::RunControl& control = {}, StepTime* times = nullptr);
  // The same on memory of the plan's types.
  bool Run(const std::byte* const* inputs, std::byte* const* outputs,
           const ops::RunControl& control);

  // After a run that gave false: the plan's result guards, up to the true value of one that
  // changed.
  std::vector<Tensor> GuardsSeen() const;

 private:
  // An address in a buffer that the caller owns.
  struct Patch {
    int address;
    int tensor;
    int64_t offset_bytes;
  };

  void Bind(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs);
  bool RunWaves(StepTime* times);
  void RunTask(Range task, bool whole_wave, const kernels::Workers& workers, StepTime* times) const;
  void RunStep(const Step& step, const kernels::Workers& workers) const;

  const Plan& plan_;
  ops::RunControl control_;  // Of the present run.
  std::shared_ptr<std::byte> arena_;
  std::shared_ptr<std::byte> thread_scratch_;
  int threads_ = 0;  // That the scratch has room for.
  std::vector<std::byte*> pointers_;
  std::vector<Patch> input_patches_;
  std::vector<Patch> output_patches_;
  std::vector<Tensor> guarded_;  // The values of the plan's result guards.
  size_t changed_guard_ = 0;
};

}  // namespace flatgrad::runtime
