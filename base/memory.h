// Aligned memory for tensors and arenas. Internal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace flatgrad {

inline constexpr int64_t kAlignmentBytes = 64;  // A cache line, and the widest vector.

constexpr int64_t DivideRoundingUp(int64_t value, int64_t by) { return (value + by - 1) / by; }
constexpr int64_t RoundUp(int64_t value, int64_t to) { return DivideRoundingUp(value, to) * to; }

// Uninitialised and never null, even for no bytes. Refuses, with the size, if there is no memory.
std::shared_ptr<std::byte> AllocateAligned(int64_t bytes);

}  // namespace flatgrad
