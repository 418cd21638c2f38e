// When two submodules have equal tensors and get the same input, as copies of one head or two fresh
// norms do, torch.export's optimizer keeps the nodes of just one.
#pragma once

#include "io/models/onnx/module/fx_notes.h"

namespace flatgrad::importers::onnx_format {

// Repeats those nodes for the other. They still read the same initializers, but their calls in
// `notes` name the other's tensors.
void RepeatMergedCalls(ModelEditor& editor, FxNotes& notes);

}  // namespace flatgrad::importers::onnx_format
