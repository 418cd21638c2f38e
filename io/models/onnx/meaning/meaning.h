// What an ONNX model's values mean, where its nodes alone do not say.
#pragma once

#include <onnx/onnx_pb.h>

#include "graph/signature.h"
#include "io/models/kit/draft.h"

namespace flatgrad::importers::onnx_format {

// Adds to the signature the axes that the file calls the batch, and of a scikit-learn model its
// classes and that it takes a table's numbers as they are. Entries that are there already stay.
void StatePorts(const onnx::ModelProto& model, Graph& graph);

// Since IR version 4, an initializer that is also listed as an input is that input's default. One
// that is among the model's weights stays a weight, which can be fed.
void KeepOverridable(const onnx::ModelProto& model, Graph& graph, StoredTensors& tensors);

// Turns each dequantize that just undoes a quantize into a fake_quantize of that one's operand.
// Where the two differ, or nodes between them move or choose among the integers, it reads a copy of
// that path which holds the integers as floats, in the same body of `draft`. A layer that is
// quantised dynamically gets such a pair too.
void JoinQuantizePairs(Graph& graph, Draft& draft);

}  // namespace flatgrad::importers::onnx_format
