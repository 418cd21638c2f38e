// The four passes that make an executable from a program, in their order. Internal.
#pragma once

#include "backends/cpu/lowering/lowerings.h"
#include "backends/cpu/plans/executable.h"

namespace flatgrad::cpu {

// Makes the steps, in an order in which they can run, and the buffers.
CpuExecutable Lower(const Program& program, absl::Span<const Id> outputs,
                    const runtime::KnownValues& known, const Lowerings& lowerings);

// Reorders the steps into tasks and waves. A large step has all threads to itself. Between two such
// steps, the small ones are gathered into chains, and chains that do not depend on each other run
// side by side where that pays. `threads` changes only the speed, never a result.
void Schedule(CpuExecutable& plan, int threads);

// Puts every temporary buffer in one arena. Buffers share bytes when their lifetimes do not
// overlap, or when a step overwrites an operand at its last use. Tasks of one wave never share, so
// reuse adds no ordering of its own.
void Place(CpuExecutable& plan);

// Plays the plan through, sharing no code with the passes that made it. Fails if a step could read
// bytes that are not yet written or already overwritten, if tasks of one wave could race, if a
// buffer leaves the arena, or if an input is written or an output is not.
absl::Status Verify(const CpuExecutable& plan);

}  // namespace flatgrad::cpu
