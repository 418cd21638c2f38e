// Completes what a loaded model's signature says of its inputs, outputs and loss. Internal.
#pragma once

#include <string>

#include "flatgrad/graph/graph.h"

namespace flatgrad {

// Reads the nodes (graph/signature/from_nodes.h), and the names of classes from a config.json in
// `folder`, which may be empty for none. What the model's file has stated stays.
void DescribePorts(Graph& graph, const std::string& folder);

}  // namespace flatgrad
