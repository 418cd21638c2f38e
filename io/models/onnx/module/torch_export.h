// Restores a module from the file of PyTorch's default exporter, which stands on torch.export.
//
// That file lists the module's tensors and says which of them each node was called with. But its
// optimizer stores equal tensors once, drops biases of zeros, and folds small ones into whatever
// transposes, expands or normalises them.
#pragma once

#include "graph/stored_tensors.h"
#include "io/models/onnx/module/fx_notes.h"

namespace flatgrad::importers::onnx_format {

// Afterwards each parameter of the module is stored once, and apart from every other.
StoredTensors RestoreTorchExport(ModelEditor& editor, FxNotes& notes);

}  // namespace flatgrad::importers::onnx_format
