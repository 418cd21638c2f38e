// Takes a trained ONNX model out of training mode. Internal.
#pragma once

#include <onnx/onnx_pb.h>

#include "graph/graph.h"

namespace flatgrad::importers::onnx_format {

// If `trained` has had such nodes switched off (Ports::switched_off), does the same to the model's
// Dropout and BatchNormalization nodes, in subgraphs and functions too. A mode that is fed or
// computed stays, and so does a batch norm whose new statistics are read.
void SwitchOffTrainingModes(const Graph& trained, onnx::ModelProto& model);

}  // namespace flatgrad::importers::onnx_format
