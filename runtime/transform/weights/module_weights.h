// A graph's weights under the names and in the layouts of the module that it was exported from, as
// its signature has them. Internal; a misfit is refused (refusal.h).
#pragma once

#include <set>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace flatgrad::runtime {

// The parameters that have values, buffers and running statistics, as a state_dict has them. A
// tensor that cannot be told in the module's terms has its name in the graph. With `only`, just
// what holds the stored tensors of those names.
NamedTensors ModuleWeightsOf(const Graph& graph, const std::set<std::string>* only = nullptr);

// The values for stored tensors that `arrays` give, by the module's names or by the graph's.
struct PlacedWeights {
  NamedTensors values;             // Under the graph's names.
  std::vector<std::string> spare;  // The arrays that went into none.
};

// Arrays of another shape for a tensor of `new_head` belong to the layer that it replaced, and are
// dropped.
PlacedWeights PlaceModuleWeights(const Graph& graph, const NamedTensors& arrays,
                                 absl::Span<const ValueId> new_head = {});

// Every name under which an array can be given.
std::vector<std::string> WeightNames(const Graph& graph);

}  // namespace flatgrad::runtime
