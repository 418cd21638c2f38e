// A model that was trained for quantisation, or quantised in the QDQ form, rounds each value to an
// integer and straight back. No gradient would cross that integer.
#pragma once

#include "flatgrad/graph/graph.h"

namespace flatgrad::onnx_format {

// Turns each dequantize that just undoes a quantize into a fake_quantize of that one's operand.
void JoinQuantizePairs(Graph& graph);

}  // namespace flatgrad::onnx_format
