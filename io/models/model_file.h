// Models on disk or in memory, in any format that flatgrad reads.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "base/os.h"
#include "graph/graph.h"
#include "io/files/output_file.h"

namespace flatgrad {

// Recognises the format by content. Errors start with the path.
absl::StatusOr<Graph> LoadGraph(const std::string& path);

// The same from memory; tensors may share `bytes`. Any files that the model refers to are looked
// for in `folder`, which is empty if there is none.
absl::StatusOr<Graph> ReadGraph(const SharedBytes& bytes, const std::string& folder = "");

// Writes JSON if the path ends in .json and .fg otherwise, atomically. The path may be the one that
// `graph` was loaded from.
absl::Status SaveGraph(const Graph& graph, const std::string& path,
                       const WriteOptions& options = {});

}  // namespace flatgrad
