// The memory that one run of a plan needs, and the loop over its waves. One thread at a time may
// use an execution; work is spread over that thread's oneTBB arena. Internal.
#pragma once

#include <memory>
#include <vector>

#include "flatgrad/runtime/compile/plan.h"

namespace flatgrad::runtime {

int ArenaThreads();  // How many threads the caller's arena has.

// When a step ran, in nanoseconds of the steady clock, and on which of the arena's threads.
struct StepTime {
  int64_t start_ns;
  int64_t end_ns;
  int thread;
};

class Execution {
 public:
  explicit Execution(const Plan& plan);  // Allocates the arena. The plan must outlive this.

  // The inputs have the plan's types, and outputs that have theirs are reused, so a warm run
  // allocates nothing. False means that a value which decided a shape has changed, and the outputs
  // mean nothing. It may refuse. `times` has room for each step, if given.
  bool Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
           const ops::RunControl& control = {}, StepTime* times = nullptr);

 private:
  // An address in a buffer that the caller owns.
  struct Patch {
    int address;
    int tensor;
    int64_t offset_bytes;
  };

  void Bind(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs);
  void RunTask(Range task, const kernels::Workers& workers, StepTime* times) const;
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
};

}  // namespace flatgrad::runtime
