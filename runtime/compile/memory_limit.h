// Finds the fastest plan that keeps within a limit on memory. Internal.
#pragma once

#include "backends/cpu/plans/plan.h"
#include "runtime/compile/liveness.h"

namespace flatgrad::runtime {

// All the tensors of one run: inputs, constants, outputs and the arena. Each thread's scratch is
// left out, so that a limit chooses the same sums for any number of threads.
int64_t TensorBytes(const Plan& plan);

// A scheduled and placed plan whose TensorBytes are at most `limit`. If there is none, it refuses,
// and names the limit that would do. `graph` is where the lines came from.
Plan PlanWithin(int64_t limit, const Graph& graph, const Program& program,
                absl::Span<const Id> outputs, const KnownValues& known);

}  // namespace flatgrad::runtime
