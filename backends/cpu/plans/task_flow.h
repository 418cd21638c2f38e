// Runs a plan's tasks on a team, each as soon as a counter says that all it waits for is done. It
// serves one run at a time, and a run allocates nothing. Internal.
#pragma once

#include <atomic>
#include <vector>

#include "backends/cpu/plans/executable.h"
#include "base/memory.h"
#include "base/team.h"

namespace flatgrad::cpu {

class TaskFlow {
 public:
  explicit TaskFlow(const CpuExecutable& plan);

  // Returns when all are over. Of their exceptions, that of the plan's earliest task passes.
  void Run(runtime::Team& team, absl::FunctionRef<void(Range steps)> run_steps);

 private:
  struct alignas(kAlignmentBytes) State {
    std::atomic<int> arrived = 0;  // Of the tasks that it waits for.
    runtime::Team::Task posted;
  };

  const std::vector<Task>& tasks_;
  // For each task, and then for the end of the run, which waits for those that nothing else does.
  std::vector<State> states_;
  std::vector<int> first_;  // The tasks beside the caller's that wait for none.
  int loose_ends_ = 0;
  runtime::FirstFailure failure_;
};

}  // namespace flatgrad::cpu
