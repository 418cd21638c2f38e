// What changes between the runs of a graph that trains, beside its samples. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::runtime {

// A variable, and the value that it takes after a run.
struct Update {
  ValueId variable;
  ValueId next;
};

// Adds an input of any type, for whoever runs the graph to feed.
inline ValueId AppendInput(Graph& graph, absl::string_view name) {
  return graph.leaves.emplace_back(Leaf{.value = graph.AddUnique(name)}).value;
}

}  // namespace flatgrad::runtime
