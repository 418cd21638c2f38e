// Finds the fastest plan that keeps within a limit on memory. Internal.
#pragma once

#include "graph/graph.h"
#include "runtime/compile/backend.h"

namespace flatgrad::runtime {

// An executable whose bytes are at most `limit`. If there is none, it refuses, and names the limit
// that would do. `graph` is where the lines came from.
std::unique_ptr<Executable> CompileWithin(int64_t limit, const Backend& backend, const Graph& graph,
                                          const Program& program, absl::Span<const Id> outputs,
                                          const KnownValues& known);

// With no limit, but for a graph whose point is to need little memory: what is cheap to compute
// again is not kept.
std::unique_ptr<Executable> CompileSparingly(const Backend& backend, const Graph& graph,
                                             const Program& program, absl::Span<const Id> outputs,
                                             const KnownValues& known);

}  // namespace flatgrad::runtime
