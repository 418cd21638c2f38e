// What training changes in an ONNX model besides its weights. Internal.
#pragma once

#include <onnx/onnx_pb.h>

#include "graph/adapter.h"
#include "graph/graph.h"

namespace flatgrad::importers::onnx_format {

// Where a new head or the training data gave `trained` other classes, puts those into `file`'s
// nodes. A list keeps its type, so one of integers numbers classes that are words. A list that is a
// stored tensor of integers goes into `tensors`, for the caller to place.
void RewriteClassLists(const Graph& trained, onnx::GraphProto& file, NamedTensors& tensors);

// If `trained` ends in a text classifier that the model lacks, adds its nodes and makes its scores
// the only output. Its tensors leave `tensors`.
void AddNewHead(const Graph& trained, onnx::ModelProto& model, NamedTensors& tensors);

// If `trained` has had such nodes switched off (Ports::switched_off), does the same to the model's
// Dropout and BatchNormalization nodes, in subgraphs and functions too. A mode that is fed or
// computed stays, and so does a batch norm whose new statistics are read.
void SwitchOffTrainingModes(const Graph& trained, onnx::ModelProto& model);

// Puts two products and a sum after each update's layer. Returns the elements of the initializers
// that it adds, for the caller to place.
NamedTensors AddSideUpdates(absl::Span<const SideUpdate> updates, onnx::ModelProto& model);

}  // namespace flatgrad::importers::onnx_format
