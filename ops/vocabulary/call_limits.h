// Bounds what a graph's functions and partners unfold to, before any of it is built. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::runtime {

inline constexpr int kMaxCallDepth = 64;
inline constexpr int64_t kMaxInlinedNodes = 10'000'000;  // That calls may add to a graph.

// Refuses functions that recurse, and calls that pass the limits above or OpRegistry::kMaxOrder, if
// every node is differentiated `order` more times. Its time is linear in the graph's own size.
void CheckCalls(const Graph& graph, int order = 0);

}  // namespace flatgrad::runtime
