// Counter-based random numbers: the same on every platform, and in any order of drawing. Internal.
#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"

namespace flatgrad {

// Number `counter` of the SplitMix64 sequence that starts from `key`. Also derives keys from keys.
constexpr uint64_t RandomBits(uint64_t key, uint64_t counter) {
  uint64_t z = key + (counter + 1) * 0x9E3779B97F4A7C15U;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
  return z ^ (z >> 31);
}

// Uniform in [0, 1).
constexpr double RandomUnit(uint64_t key, uint64_t counter) {
  return static_cast<double>(RandomBits(key, counter) >> 11) * 0x1p-53;
}

// The key for one named use of a seed.
constexpr uint64_t RandomKey(uint64_t seed, absl::string_view use) {
  uint64_t key = RandomBits(seed, 0);
  for (const char letter : use) key = RandomBits(key, static_cast<uint8_t>(letter));
  return key;
}

}  // namespace flatgrad
