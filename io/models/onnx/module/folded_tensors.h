// Finds the module's tensors in what torch.export's optimizer has folded them into.
#pragma once

#include "graph/stored_tensors.h"
#include "io/models/onnx/module/fx_notes.h"

namespace flatgrad::importers::onnx_format {

// Gives a record to each folded tensor that has none, undoing the fold where that is possible.
// Then, where several tensors hold one of the module's, computes the others from the first.
void RestoreFoldedTensors(ModelEditor& editor, const FxNotes& notes, StoredTensors& tensors);

}  // namespace flatgrad::importers::onnx_format
