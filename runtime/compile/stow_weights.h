// Keeps a weight from being in memory twice, as it was read and as it is packed. Internal.
#pragma once

#include "runtime/compile/liveness.h"

namespace flatgrad::runtime {

// `value` holds the dense constant `root`. Stows (graph/stowage.h) each weight that can be had back
// from it: through primitives that unpack, copies, widened floats, concatenations, and views that
// show every element once.
void StowSourcesOf(const Program& program, Id root, const Tensor& value);

}  // namespace flatgrad::runtime
