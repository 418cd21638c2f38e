// Times the parts of parallel loops, to tell how far a step could be spread.
#pragma once

#include <cstdint>
#include <vector>

namespace flatgrad::kernels {

int64_t NowNs();  // Of the steady clock.

// While one lives, each Workers::For of its thread stays on that thread and is noted here.
struct LoopMeter {
  struct Loop {
    int64_t start_ns;
    std::vector<int64_t> parts_ns;
  };

  LoopMeter();
  ~LoopMeter();
  LoopMeter(const LoopMeter&) = delete;
  LoopMeter& operator=(const LoopMeter&) = delete;

  std::vector<Loop> loops;  // In the order in which they ended.
};

}  // namespace flatgrad::kernels
