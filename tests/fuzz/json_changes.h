// Mutators for the targets that read JSON. Few changes to its bytes leave it sound, so these change
// its values. Text that is no JSON is left to libFuzzer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"

namespace flatgrad::testing {

// As LLVMFuzzerCustomMutator.
size_t MutateJson(uint8_t* data, size_t size, size_t max_size, unsigned seed);
// As LLVMFuzzerCustomCrossOver. The result is `first`, with one field of `second` in its own place.
size_t CrossJson(absl::Span<const uint8_t> first, absl::Span<const uint8_t> second,
                 absl::Span<uint8_t> result, unsigned seed);

}  // namespace flatgrad::testing
