// Exporters merge, drop and fold a module's tensors in ways that change no result but do change how
// it trains. This puts the model back as its author had it, before it is read, so that the graph
// and any file that is written from it agree. docs/signature.md lists what is restored.
#pragma once

#include "graph/stored_tensors.h"
#include "io/models/onnx/module/fx_notes.h"

namespace flatgrad::importers::onnx_format {

// Returns what the file says of its tensors. An entry that is only a guess has no role yet.
StoredTensors RestoreModule(onnx::ModelProto& model, DecodedTensors& decoded, Allowance& allowance);

// The same for each exporter, in the file of its name.

// Afterwards each parameter of the module is stored once, and apart from every other.
StoredTensors RestoreTorchExport(ModelEditor& editor, FxNotes& notes);

// The result has names and layouts, but no roles.
StoredTensors RestoreTorchScript(ModelEditor& editor);

StoredTensors RestoreKeras(ModelEditor& editor);

}  // namespace flatgrad::importers::onnx_format
