// What the signature records of a stored tensor: its role, and its names in the module. Internal.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/stored_tensors.h"

namespace flatgrad::runtime {

// Records the role, and makes the leaf a parameter if it trains, or else a constant.
void SetRole(Graph& graph, Leaf& leaf, Role role, Basis basis);

// The name of a stored tensor in the module that it was exported from, or else its own.
std::string NameInModule(const StoredTensors& tensors, const std::string& stored);
// The further names that the module has for it, as for a last layer that is also the embedding.
std::vector<std::string> TiedNames(const StoredTensors& tensors, const std::string& stored);

}  // namespace flatgrad::runtime
