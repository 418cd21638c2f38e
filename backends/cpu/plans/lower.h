// Makes the steps and buffers of an executable from a program. Internal.
#pragma once

#include "backends/cpu/lowering/lowerings.h"
#include "backends/cpu/plans/executable.h"

namespace flatgrad::cpu {

// The steps come in an order in which
// they can run; they are not yet scheduled, and the buffers not yet placed.
CpuExecutable Lower(const Program& program, absl::Span<const Id> outputs,
                    const runtime::KnownValues& known, const Lowerings& lowerings);

}  // namespace flatgrad::cpu
