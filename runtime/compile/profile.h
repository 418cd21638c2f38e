// Where a plan's time goes, step by step and in the user's names. Internal.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace flatgrad::runtime {

// When a step ran, in nanoseconds of the steady clock, and on which of the arena's threads.
struct StepTime {
  int64_t start_ns;
  int64_t end_ns;
  int thread;
};

struct StepProfile {
  std::vector<int> nodes;  // Of the graph: the kernel's first, then those fused with it.
  std::string work;        // "matmul [128,512] + 2 fused", "3 fused [128,512]"
  double median_ns = 0;
  double flops = 0;
  int64_t bytes = 0;
  StepTime time;  // In the run of median length, counted from its start.
};

struct Profile {
  std::vector<StepProfile> steps;
  // From a run on one thread: all of it, and the longest chain of steps and of their parts that
  // must follow one another.
  double work_ns = 0;
  double critical_path_ns = 0;
  int64_t working_bytes = 0;  // The arena and the threads' scratch.
};

}  // namespace flatgrad::runtime
