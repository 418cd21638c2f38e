// Writes trained weights back into the ONNX model that they came from.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "flatgrad/graph/graph.h"

namespace flatgrad {

// Writes the model at `original_path` to `out_path`, atomically, with the values that `trained`
// holds under the same names. The two paths may be the same. Inputs, outputs and nodes stay.
//
// A parameter may have a new shape; declared shapes that follow from it are corrected or freed. A
// parameter that has no place in the model is an error. External data moves into the new file,
// unless that would pass protobuf's 2 GiB; then it goes into a new file beside it.
absl::Status WriteOnnxWeights(const std::string& original_path, const Graph& trained,
                              const std::string& out_path);

}  // namespace flatgrad
