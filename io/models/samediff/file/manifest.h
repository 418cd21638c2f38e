// A shard's list of the arrays that follow its graph. Internal.
#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"

namespace flatgrad::importers::samediff {

struct Extent {
  uint64_t offset = 0;  // From the start of the shard.
  uint64_t bytes = 0;
};
using Manifest = absl::flat_hash_map<absl::string_view, Extent>;  // By variable name.

// Reads a map from strings to pairs of longs in Java's serialisation format; no bytes are an empty
// map. The names point into `bytes`. Refuses (see refusal.h) anything else.
Manifest ReadManifest(absl::string_view bytes);

// The unsigned number in `size` bytes, at most 8. Refuses a cut file.
uint64_t BigEndianAt(absl::string_view bytes, uint64_t offset, int size);

}  // namespace flatgrad::importers::samediff
