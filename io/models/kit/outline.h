// Copies a region of a graph into functions, which take what they read from outside. Internal.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "graph/graph.h"

namespace flatgrad::importers::samediff {

// A graph in dependency order that is still growing.
struct Outlined {
  const Graph& graph;
  const std::vector<int>& producers;
  // Those that a function holds a copy of, where all others are passed to it.
  const absl::flat_hash_map<ValueId, Tensor>& constants;
};

struct Outline {
  Graph functions[2];  // Unnamed. Both take the parameters and then the captured values.
  ValueIds captured;
};

// Function i computes results[i], by the nodes whose values are `inside` and no parameters.
Outline OutlinePair(const Outlined& from, const ValueIds& parameters, const ValueIds (&results)[2],
                    absl::FunctionRef<bool(ValueId)> inside);

}  // namespace flatgrad::importers::samediff
