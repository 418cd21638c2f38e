// A model's inputs and outputs, in the tensors that stand for them.
#pragma once

#include <onnx/onnx_pb.h>

#include "io/models/onnx/rules/onnx_node.h"

namespace flatgrad::importers::onnx_format {

// With kAnySize for a free size; nothing if the rank is free too.
std::optional<Shape> DeclaredShape(const onnx::TypeProto::Tensor& type);

// A sequence or an optional becomes one input for each of its parts. Other types than those and
// tensors of numbers are Unsupported.
void AddModelInput(const onnx::ValueInfoProto& input, OnnxDraft& draft);

// Likewise. An output of strings is left out if there is another, so that a classifier whose labels
// are words gives its scores.
void AddModelOutputs(const onnx::GraphProto& graph, OnnxDraft& draft);

}  // namespace flatgrad::importers::onnx_format
