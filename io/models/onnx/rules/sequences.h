// ONNX's sequences and optionals, as our lists and a flag. Each function that takes only a node is
// the adapter of the op of its name.
#pragma once

#include "io/models/onnx/rules/onnx_node.h"

namespace flatgrad::importers::onnx_format {

// Of any value; a tensor is its own only part.
Parts PartsOf(const GraphDraft& draft, const std::string& name);
// The names of the parts that there are.
NameList Listed(const Parts& parts);
// Makes `name` stand for a value of the kind of `like`, and returns its parts, still undefined.
Parts Declare(GraphDraft& draft, const std::string& name, const Parts& like);
// `parts` with all that `like` has: a plain value is present, and an absent one an empty list.
Parts Widened(OnnxNode& node, Parts parts, const Parts& like);
Parts EmptyList(OnnxNode& node, DType dtype = kFloat32);

void Identity(OnnxNode& node);
void Optional(OnnxNode& node);
void OptionalGetElement(OnnxNode& node);
void OptionalHasElement(OnnxNode& node);
void ConcatFromSequence(OnnxNode& node);
void SequenceEmpty(OnnxNode& node);
void SplitToSequence(OnnxNode& node);

// For ops that differ from ours only in that the first input, the output or both are sequences.
void TakesSequence(OnnxNode& node);
void GivesSequence(OnnxNode& node);
void EditsSequence(OnnxNode& node);

}  // namespace flatgrad::importers::onnx_format
