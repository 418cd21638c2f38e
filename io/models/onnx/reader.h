// Reads ONNX models. docs/onnx.md describes what becomes of them.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "io/files/input_file.h"

namespace flatgrad {

// Whether the bytes start as a model does. A file that is cut short still counts.
bool LooksLikeOnnx(absl::string_view bytes);

// Tensors may share a `file` that is in memory. External data is read from `folder`, which is empty
// if there is none. Refuses (refusal.h) a damaged model. An op with no translation stays as a node
// whose op is "onnx::Name" or "domain::Name", so it is an error only for a run that needs it.
Graph ReadOnnx(const InputFile& file, const std::string& folder);

// The ops that have a translation, sorted: "Abs", ..., "ai.onnx.ml.Scaler".
std::vector<std::string> SupportedOnnxOps();

}  // namespace flatgrad
