// Puts nodes in dependency order. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad {

// Moves each node's producers in front of it and otherwise keeps the order. Takes linear time and
// no stack. Refuses a cycle, naming its nodes.
void SortTopologically(Graph& graph);

}  // namespace flatgrad
