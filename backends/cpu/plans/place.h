// Puts every temporary buffer of a scheduled plan in one arena. Internal.
//
// Buffers share bytes when their lifetimes do not overlap, or when a step overwrites an operand at
// its last use. Tasks of one wave never share, so reuse adds no ordering of its own.
#pragma once

#include "backends/cpu/plans/executable.h"

namespace flatgrad::cpu {

void Place(CpuExecutable& plan);

}  // namespace flatgrad::cpu
