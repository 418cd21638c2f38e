// Hands a part of a device's program to the host's back end, with its fast kernels. Internal.
#pragma once

#include "runtime/compile/plan.h"

namespace flatgrad::runtime {

// Whether the lines mean the same to any back end.
bool MayChangeBackend(const Program& program);

// Computes all lines of such a program. The plan's inputs are the program's, and then its stored
// constants, so that nothing is folded or packed. `graph` names the origins. With none, a refusal
// names no node.
Plan CompileOnHost(const Program& program, absl::Span<const Id> outputs,
                   std::shared_ptr<const Graph> graph);

}  // namespace flatgrad::runtime
