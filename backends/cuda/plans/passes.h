// The passes that make an executable from a program, in their order. Internal.
#pragma once

#include "backends/cuda/lowering/lowerings.h"
#include "backends/cuda/plans/executable.h"

namespace flatgrad::cuda {

// Makes the steps, in the program's order, and their buffers. Constants are still on the host.
void Lower(const ops::Program& program, absl::Span<const Id> outputs,
           const runtime::KnownValues& known, const Lowerings& lowerings, runtime::Aim aim,
           GpuExecutable& plan);

// Gathers the steps into launches and segments. For the least time, small pieces share a launch
// where that holds up nothing that is urgent.
void Schedule(GpuExecutable& plan, runtime::Aim aim);

// Puts every temporary buffer in one arena, and makes each launch follow those that used its bytes
// before. For the least time, a small buffer's bytes rest for a few launches, so that using them
// again seldom ties two branches together.
void PlaceBuffers(GpuExecutable& plan, runtime::Aim aim);

// Gives each launch a stream, so that those which do not follow one another may run side by side.
void AssignStreams(GpuExecutable& plan);

// Compiles the kernels, and puts the constants on the GPU.
void Load(GpuExecutable& plan);

}  // namespace flatgrad::cuda
