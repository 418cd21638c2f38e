// Simplifiers such as onnxsim, and tf2onnx, store equal tensors once and leave no trace of it. In a
// fresh model, all biases of one size are then one tensor, and so are all norms' scales.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "flatgrad/graph/formats/onnx/module/model_editor.h"

namespace flatgrad::onnx_format {

// Gives each layer its own copy of a tensor whose elements are all alike. A layer that is called
// twice keeps one. `name_for` proposes a copy's name; the layer for which it proposes the tensor's
// own name, or else the first, keeps that.
void SplitSharedFills(ModelEditor& editor, absl::FunctionRef<std::string(Reading)> name_for);

}  // namespace flatgrad::onnx_format
