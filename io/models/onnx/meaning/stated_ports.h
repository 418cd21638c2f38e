// What an ONNX file says of its inputs and outputs, and our nodes do not keep. Internal.
#pragma once

#include <onnx/onnx_pb.h>

#include "graph/graph.h"

namespace flatgrad::importers::onnx_format {

// Adds to the signature the axes that the file calls the batch, and of a scikit-learn model its
// classes and that it takes a table's numbers as they are. Entries that are there already stay.
void StatePorts(const onnx::ModelProto& model, Graph& graph);

}  // namespace flatgrad::importers::onnx_format
