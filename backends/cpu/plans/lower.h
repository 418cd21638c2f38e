// Makes the steps and buffers of a plan from a program. Internal.
#pragma once

#include "backends/cpu/plans/plan.h"
#include "runtime/compile/liveness.h"

namespace flatgrad::runtime {

// Each output shows the whole of a different computed value. The steps come in an order in which
// they can run; they are not yet scheduled, and the buffers not yet placed.
Plan Lower(const Program& program, absl::Span<const Id> outputs, const KnownValues& known);

}  // namespace flatgrad::runtime
