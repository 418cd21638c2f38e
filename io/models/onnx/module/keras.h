// Restores a Keras model from the file that tf2onnx writes.
#pragma once

#include "flatgrad/graph/formats/onnx/module/model_editor.h"
#include "flatgrad/graph/signature/tensors.h"

namespace flatgrad::onnx_format {

StoredTensors RestoreKeras(ModelEditor& editor);

}  // namespace flatgrad::onnx_format
