// Joins the unstable pieces into which exporters cut a stable function, such as the logarithm of a
// sigmoid, so that it has the function's value and derivatives. docs/numbers.md lists them.
// Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::runtime {

// Replaces the last piece of each by built-in ops, in the graph and its functions, so the graph can
// still be saved. Every value keeps its id, name, type and meaning, and no path from a value among
// `wrt` is cut. Returns whether anything changed.
bool Stabilise(Graph& graph, absl::Span<const ValueId> wrt = {});

}  // namespace flatgrad::runtime
