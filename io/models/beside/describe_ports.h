// Completes what a loaded model's signature says of its inputs, outputs and loss. Internal.
#pragma once

#include <string>

#include "graph/graph.h"

namespace flatgrad {

// Reads the nodes (runtime/transform/signature/from_nodes.h), and the names of classes from a
// config.json in `folder`, which may be empty for none. What the model's file has stated stays.
void DescribePorts(Graph& graph, const std::string& folder);

}  // namespace flatgrad
