// The memory that one run of a plan needs, and the loop over its steps. One thread at a time may
// use an execution; work is spread over that thread's oneTBB arena. Internal.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/plans/executable.h"
#include "backends/cpu/plans/guard_zones.h"
#include "backends/cpu/plans/task_flow.h"

namespace flatgrad::cpu {

using runtime::StepTime;

class CpuExecution final : public runtime::Execution {
 public:
  explicit CpuExecution(const CpuExecutable& plan);

  void Run(const ops::Buffers& buffers, runtime::Workspace& workspace,
           const ops::RunControl& control) override {
    Run(buffers, workspace, control, nullptr);
  }
  // `times` has room for each step, if given.
  void Run(const ops::Buffers& buffers, runtime::Workspace& workspace,
           const ops::RunControl& control, StepTime* times);

 private:
  // An address in a buffer that the caller owns.
  struct Patch {
    int address;
    int tensor;
    int64_t offset_bytes;
  };

  void PointInto(std::byte* arena);
  void RunSteps(Range steps, int threads);
  void RunStep(const Step& step, const kernels::Workers& workers) const;

  const CpuExecutable& plan_;
  TaskFlow flow_;
  GuardZones guards_;
  ops::RunControl control_;  // Of the present run, as is the next.
  StepTime* times_ = nullptr;
  std::byte* arena_ = nullptr;  // Of the latest run, as is the next.
  std::byte* thread_scratch_ = nullptr;
  std::vector<std::byte*> pointers_;
  std::vector<Patch> input_patches_;
  std::vector<Patch> output_patches_;
};

}  // namespace flatgrad::cpu
