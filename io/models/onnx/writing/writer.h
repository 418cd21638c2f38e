// Writes trained weights back into the ONNX model that they came from.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "graph/adapter.h"
#include "graph/graph.h"
#include "io/files/output_file.h"

namespace flatgrad {

// Writes the model that `trained` was read from, which it must have as its `source`, with the
// graph's present weights and signature. Inputs and outputs stay, and so do nodes, but for those
// that restoring the module added (module/restore.h), and those of `updates`.
//
// A tensor may have a new shape; declared shapes that follow from it are corrected or freed. One
// that has changed and has no place in the model is an error. External data moves into the new
// file, unless that would pass protobuf's 2 GiB; then it goes into a new file beside it.
absl::Status WriteOnnxWeights(const Graph& trained, const std::string& path,
                              const WriteOptions& options = {},
                              absl::Span<const SideUpdate> updates = {});

}  // namespace flatgrad
