// Restores a Keras model from the file that tf2onnx writes.
#pragma once

#include "graph/stored_tensors.h"
#include "io/models/onnx/module/model_editor.h"

namespace flatgrad::importers::onnx_format {

StoredTensors RestoreKeras(ModelEditor& editor);

}  // namespace flatgrad::importers::onnx_format
