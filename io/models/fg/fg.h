// flatgrad's own format, binary and JSON (see docs/file-format.md). Both round trips are exact,
// except that leaves come back grouped by kind. All functions refuse (see refusal.h) bad input.
#pragma once

#include "base/os.h"
#include "graph/graph.h"
#include "io/files/input_file.h"

namespace flatgrad {

inline constexpr uint32_t kFormatVersion = 1;

// Text grows at most fourfold on its way to a FlatBuffer, which must stay under 2 GiB.
inline constexpr size_t kMaxJsonBytes = size_t{500} << 20;

// Verifies every checksum. Large tensors share a `file` that is in memory. From a disk each gets
// memory of its own, which can be freed alone.
Graph ReadFgFile(const InputFile& file);
inline Graph ReadFg(const SharedBytes& file) { return ReadFgFile(file); }
void WriteFg(const Graph& graph, ByteSink sink);

void CheckJsonSize(size_t bytes);  // For a file, before it is read.
Graph ReadFgJson(absl::string_view text);
void WriteFgJson(const Graph& graph, ByteSink sink);

}  // namespace flatgrad
