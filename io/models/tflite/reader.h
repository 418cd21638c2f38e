// Models of TFLite and LiteRT. docs/tflite.md says what they become.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "io/files/input_file.h"

namespace flatgrad {

inline bool LooksLikeTflite(absl::string_view bytes) {
  return bytes.size() >= 8 && bytes.substr(4, 4) == "TFL3";
}

// Refuses (see refusal.h) a damaged file. What it cannot translate becomes a node whose op starts
// with "tflite::", so that only a request that needs it is refused. Any files that the model refers
// to must lie in `folder`.
Graph ReadTflite(const InputFile& file, const std::string& folder);

std::vector<std::string> SupportedTfliteOps();  // Sorted.

}  // namespace flatgrad
