// What PyTorch's exporters leave behind about the module that a model came from.
//
// Both exporters fold constants, which gives many weights a name like "onnx::MatMul_812" or
// "val_41" and turns tables, such as a rotary embedding's, into what look like weights.
#pragma once

#include <onnx/onnx_pb.h>

#include "flatgrad/graph/graph.h"

namespace flatgrad::onnx_format {

// Notes each renamed parameter's name in the module (metadata::kModuleNamePrefix). Where the file
// lists the module's parameters, what was made of none of them becomes a constant, and a scalar
// that is one of them a parameter.
void RecoverModule(const onnx::GraphProto& proto, Graph& graph);

}  // namespace flatgrad::onnx_format
