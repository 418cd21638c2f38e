// A sequence of short parallel loops for which the threads stay together. They meet between stages
// through one shared counter, where a Workers::For for each would fork and join.
#pragma once

#include "backends/cpu/kernels/workers.h"

namespace flatgrad::kernels {

inline constexpr int64_t kMaxStageParts = 64;

// Calls body(stage, part, scratch) for every part of every stage. A stage starts once the one
// before is done, and sees all that it wrote. A thread keeps its part from stage to stage, and
// takes over those whose threads are late or absent. The body must not refuse.
void ForStages(const Workers& workers, int64_t stages, int64_t parts,
               absl::FunctionRef<void(int64_t stage, int64_t part, std::byte* scratch)> body);

}  // namespace flatgrad::kernels
