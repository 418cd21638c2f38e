// Checks a finished plan by playing it through, sharing no code with the passes that made it.
// Internal.
#pragma once

#include "absl/status/status.h"
#include "backends/cpu/plans/executable.h"

namespace flatgrad::cpu {

// Fails if a step could read bytes that are not yet written or already overwritten, if tasks of one
// wave could race, if a buffer leaves the arena, or if an input is written or an output is not.
absl::Status Verify(const CpuExecutable& plan);

}  // namespace flatgrad::cpu
