// The adapters of the ONNX ops that hold subgraphs.
#pragma once

#include "io/models/onnx/rules/onnx_node.h"

namespace flatgrad::importers::onnx_format {

void If(OnnxNode& node);
void Loop(OnnxNode& node);
void Scan(OnnxNode& node);
void SequenceMap(OnnxNode& node);

}  // namespace flatgrad::importers::onnx_format
