// The adapters of the normalisations whose definitions differ from one opset to another.
#pragma once

#include "io/models/onnx/rules/onnx_node.h"

namespace flatgrad::importers::onnx_format {

// A norm is computed in float32 at the least, and as accurately whichever type this names.
void TakeStashType(OnnxNode& node);

void BatchNormalization(OnnxNode& node);
void GroupNormalization(OnnxNode& node);
void LayerNormalization(OnnxNode& node);
void MeanVarianceNormalization(OnnxNode& node);

}  // namespace flatgrad::importers::onnx_format
