// Groups a plan's steps into tasks and waves. Internal.
//
// A large step has all threads to itself. Between two such steps, the small ones are gathered into
// chains, and chains that do not depend on each other run side by side where that pays.
#pragma once

#include "backends/cpu/plans/executable.h"

namespace flatgrad::cpu {

// Reorders the steps. `threads` changes only the speed, never a result.
void Schedule(CpuExecutable& plan, int threads);

}  // namespace flatgrad::cpu
