// A builder's nodes as ONNX's messages. Internal.
#pragma once

#include <onnx/onnx_pb.h>

#include "graph/graph.h"
#include "io/exports/nodes/builder.h"

namespace flatgrad::exporting {

// Fills in the model's graph and opset, and returns the elements of its tensors. A value without a
// name gets one that `graph` does not use.
NamedTensors WriteMessages(Builder& builder, const Graph& graph, onnx::ModelProto& model);

}  // namespace flatgrad::exporting
