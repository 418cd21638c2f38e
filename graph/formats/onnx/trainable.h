// Tells weights from the other tensors that an ONNX file stores, which does not mark them.
#pragma once

#include "flatgrad/graph/graph.h"

namespace flatgrad::onnx_format {

// Every initialiser arrives as a parameter. This makes constants of those that nobody would train,
// judged by how the graph uses them, by their names and by their values; and makes parameters of
// the coefficients of linear models.
void SettleParameters(Graph& graph);

}  // namespace flatgrad::onnx_format
