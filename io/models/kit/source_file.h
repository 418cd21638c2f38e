// What a graph remembers of the foreign file that it was read from, so that trained weights can be
// written back. Each format that can do so has its own kind. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad {

struct SourceFile {
  explicit SourceFile(absl::string_view ending) : extension(ending) {}

  const absl::string_view extension;  // Of the format's files, such as ".onnx".
};

inline bool WasReadFrom(const Graph& graph, absl::string_view extension) {
  return graph.source != nullptr && graph.source->extension == extension;
}

}  // namespace flatgrad
