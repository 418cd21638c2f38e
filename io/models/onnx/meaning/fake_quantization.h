// A model that was trained for quantisation, or quantised in the QDQ form, rounds each value to an
// integer and later scales it back. No gradient would cross that integer.
#pragma once

#include "io/models/kit/draft.h"

namespace flatgrad::importers::onnx_format {

// Turns each dequantize that just undoes a quantize into a fake_quantize of that one's operand.
// Where the two differ, or nodes between them move or choose among the integers, it reads a copy of
// that path which holds the integers as floats, in the same body of `draft`.
void JoinQuantizePairs(Graph& graph, Draft& draft);

}  // namespace flatgrad::importers::onnx_format
