// Simplifiers such as onnxsim, and tf2onnx, store equal tensors once and leave no trace of it. In a
// fresh model, all biases of one size are then one tensor, and so are all norms' scales.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "io/models/onnx/module/model_editor.h"

namespace flatgrad::importers::onnx_format {

// A product that a simplifier fused has lost its scope, but the value after it has kept that.
void RestoreScopes(ModelEditor& editor);

// Gives each layer its own copy of a tensor whose elements are all alike. With `splits_blocks`, so
// too of any tensor that the same layer of several blocks reads, as in blocks that were copied from
// one. A layer that is called twice keeps one. `name_for` proposes a copy's name; the layer for
// which it proposes the tensor's own name, or else the first, keeps that.
void SplitSharedTensors(ModelEditor& editor, bool splits_blocks,
                        absl::FunctionRef<std::string(Reading)> name_for);

}  // namespace flatgrad::importers::onnx_format
