// The passes that make an executable from a program, in their order. Internal.
#pragma once

#include "backends/cpu/lowering/lowerings.h"
#include "backends/cpu/plans/executable.h"

namespace flatgrad::cpu {

// The program in which each kernel that can do the work of its only reader does, if there is one.
std::optional<Program> MergeReaders(const Program& given, absl::Span<const Id> outputs,
                                    const runtime::KnownValues& known, const Lowerings& lowerings);

// Makes the steps, in an order in which they can run, and the buffers.
CpuExecutable Lower(const Program& program, absl::Span<const Id> outputs,
                    const runtime::KnownValues& known, const Lowerings& lowerings);

// Reorders the steps into tasks and waves, and says how many threads each step is worth. The caller
// runs the large steps in their order. Between two of them, the small ones are gathered into
// chains. Where that pays, chains run side by side, or beside the next large step if it does not
// need them. `threads` changes only the speed, never a result.
void Schedule(CpuExecutable& plan, int threads);

// Puts every temporary buffer in one arena. Buffers share bytes when their lifetimes do not
// overlap, or when a step overwrites an operand at its last use. Tasks of one wave never share, so
// reuse adds no ordering among them.
void Place(CpuExecutable& plan);

// Makes each task wait for those that write what it reads, and for those that use what it
// overwrites.
void Link(CpuExecutable& plan);

// Plays the plan through, sharing no code with the passes that made it. Fails if a step could read
// bytes that are not yet written or already overwritten, if two tasks could race or one would wait
// for ever, if a buffer leaves the arena, or if an input is written or an output is not.
absl::Status Verify(const CpuExecutable& plan);

}  // namespace flatgrad::cpu
