// Undoes the folding that leaves several copies of a parameter's elements in a file, where each
// copy would otherwise train on its own. The values are the evidence.
#pragma once

#include <string>

#include "io/models/kit/roles.h"
#include "io/models/onnx/module/model_editor.h"

namespace flatgrad::importers::onnx_format {

// If the initializer `copy` is the initializer `original`, transposed or not as told and in any
// shape, it is computed from that. Returns whether it was.
bool JoinCopy(ModelEditor& editor, const std::string& copy, const std::string& original,
              bool transposed);

// If the initializer is the same all along some axes, it becomes a smaller one named `wanted`,
// expanded. `was_expanded` vouches for the first axis of a filled one. Returns the name that is
// stored afterwards.
std::string UnfoldExpansion(ModelEditor& editor, const std::string& name, absl::string_view wanted,
                            bool was_expanded);

// The same for one whose elements were picked, many times each, from a small table.
std::string UnfoldLookup(ModelEditor& editor, const std::string& name);

// The same for the exponential of a parameter, such as a temperature that is learnt as a logarithm.
std::string UnfoldExponential(ModelEditor& editor, const std::string& name,
                              absl::string_view wanted);

}  // namespace flatgrad::importers::onnx_format
