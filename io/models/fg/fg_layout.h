// What the readers and writers of .fg and its JSON form agree on. Internal.
#pragma once

#include <cstdint>

#include "graph/graph.h"
#include "io/files/allowance.h"
#include "io/files/input_file.h"

namespace flatgrad {

// The last bytes of a .fg file, which is: the FlatBuffer, the blocks, this.
struct FgTrailer {
  static constexpr uint64_t kMagic = 0x444E455F44524746;  // "FGRD_END"

  uint64_t flatbuffer_bytes = 0;
  uint64_t flatbuffer_checksum = 0;
  uint64_t magic = kMagic;
};

// In `attrs`, {"bits": N} is the double with those bits: text has no other way to spell most NaNs.
inline constexpr char kBitsKey[] = "bits";

// From here on, a double may be a rounded integer.
inline constexpr double kFirstInexactInteger = 0x1p53;

// Many offsets may lead to one large list or tensor, so a small file could unfold without end.
Allowance UnfoldingOf(size_t file_bytes);

uint64_t FgChecksum(absl::string_view bytes);

// Refuses a FlatBuffer that is unsafe to read.
void VerifyFg(absl::string_view flatbuffer);

// The graph in a FlatBuffer that has been verified. `blocks` is what schema::Block points into.
Graph DecodeFg(absl::string_view flatbuffer, const InputFile& blocks);

// Whether a leaf's own dtype and shape describe its data, so that it needs no `fallback`.
inline bool DeclaresItsData(const Leaf& leaf) {
  return leaf.dtype == leaf.data.dtype() && leaf.shape == leaf.data.shape();
}

inline Leaf LeafHolding(const Tensor& data) {
  return {LeafKind::kConstant, kNoValue, data.dtype(), data.shape(), data};
}

// Whether a reader would give `node` its name anyway.
inline bool HasDefaultName(const Graph& graph, const Node& node) {
  for (const ValueId output : node.outputs) {
    if (output != kNoValue) return node.name == graph.NameOf(output);
  }
  return node.name.empty();
}

// Refuses a name that a FlexBuffer map cannot hold.
void CheckMapKey(absl::string_view key);

}  // namespace flatgrad
