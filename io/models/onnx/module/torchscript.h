// Restores a module from the file of PyTorch's older exporter, which stands on TorchScript.
//
// That file has no list of the module's tensors. It stores equal ones once, with an Identity for
// each further name, and gives those that it transposes or folds names such as "onnx::MatMul_812".
// What they were follows from the names of the nodes, which are their modules' paths.
#pragma once

#include "graph/stored_tensors.h"
#include "io/models/onnx/module/model_editor.h"

namespace flatgrad::importers::onnx_format {

// The result has names and layouts, but no roles.
StoredTensors RestoreTorchScript(ModelEditor& editor);

// Whether an exporter made the name up.
bool IsMadeUp(absl::string_view name);

}  // namespace flatgrad::importers::onnx_format
