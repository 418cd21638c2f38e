// A function sees only its inputs, and only the outermost graph has parameters. So a model that
// becomes a function hands its parameters to that graph, and gets them back as operands. Internal.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace flatgrad::runtime {

// Adds `body` and its own functions to the graph. Its parameters become the graph's, named
// "NAME/PARAMETER", and join `handed`, which lists those of the functions that were added before.
// Refuses (refusal.h) a name that is taken, and parameters behind a function with its own partner.
void AddFunction(Graph& graph, const std::string& name, Graph body,
                 std::vector<std::string>& handed);

}  // namespace flatgrad::runtime
