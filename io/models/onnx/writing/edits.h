// Keeps the lists of classes in a classical model's nodes true of the model once it has trained.
#pragma once

#include <onnx/onnx_pb.h>

#include "graph/graph.h"

namespace flatgrad::importers::onnx_format {

// Where a new head or the training data gave `trained` other classes, puts those into `file`'s
// nodes. A list keeps its type, so one of integers numbers classes that are words. A list that is a
// stored tensor of integers goes into `tensors`, for the caller to place.
void RewriteClassLists(const Graph& trained, onnx::GraphProto& file, NamedTensors& tensors);

}  // namespace flatgrad::importers::onnx_format
