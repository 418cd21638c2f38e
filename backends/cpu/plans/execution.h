// The memory that one run of a plan needs, and the loop over its waves. One thread at a time may
// use an execution; work is spread over that thread's oneTBB arena. Internal.
#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/plans/executable.h"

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
  void RunTask(Range task, bool whole_wave, const kernels::Workers& workers, StepTime* times) const;
  void RunStep(const Step& step, const kernels::Workers& workers) const;

  const CpuExecutable& plan_;
  ops::RunControl control_;     // Of the present run.
  std::byte* arena_ = nullptr;  // Of the latest run, as is the next.
  std::byte* thread_scratch_ = nullptr;
  std::vector<std::byte*> pointers_;
  std::vector<Patch> input_patches_;
  std::vector<Patch> output_patches_;
};

}  // namespace flatgrad::cpu
