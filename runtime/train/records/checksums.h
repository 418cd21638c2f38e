// Checksums, by which a checkpoint knows its model, its data and its own bytes. Internal.
#pragma once

#include <xxhash.h>

#include "absl/strings/str_cat.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

class Checksum {
 public:
  Checksum() {
    if (state_ == nullptr) throw std::bad_alloc();
    XXH3_64bits_reset(state_.get());
  }

  void Add(absl::string_view bytes) {
    XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  }
  void AddWord(absl::string_view word) { Add(absl::StrCat(word.size(), ":", word)); }
  // Its bytes are to follow.
  void AddArray(absl::string_view name, const TensorType& type) {
    AddWord(name);
    AddWord(ToString(type));
  }

  uint64_t Value() const { return XXH3_64bits_digest(state_.get()); }
  std::string Text() const { return absl::StrCat(absl::Hex(Value(), absl::kZeroPad16)); }

 private:
  std::unique_ptr<XXH3_state_t, decltype(&XXH3_freeState)> state_{XXH3_createState(),
                                                                  XXH3_freeState};
};

// In hexadecimal.
std::string FingerprintOfNodes(const Graph& graph);
std::string FingerprintOfLeaves(const Graph& graph);
std::string FingerprintOf(const NamedTensors& arrays);
std::string FingerprintOf(const Dataset& data);  // It reads every sample once, a few at a time.

}  // namespace flatgrad::runtime
