// Finds the loops in a draft (see frames.h) by their pattern of nodes. Internal.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace flatgrad::importers::samediff {

// The ops that stand for a loop once it is found.
inline constexpr char kCarriedOp[] = "carried";  // (first value) -> value in an iteration.
inline constexpr char kLoopOp[] = "loop";        // (predicate, carried..., next...) -> last....

// For each value, the one that it is a mere copy of, or else itself.
std::vector<ValueId> Originals(const Graph& draft);

// Cuts the cycles. Each loop variable's merge becomes a kCarriedOp node, whose attribute "loop" is
// the value of its loop's first variable, and each loop that has an exit gets a kLoopOp node.
// Every enter, exit and next_iteration becomes an identity, or else an unsupported op.
void CutLoops(Graph& draft, const std::vector<ValueId>& originals);

}  // namespace flatgrad::importers::samediff
