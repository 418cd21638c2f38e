// Where counts of steps end up, when they are rounded to bytes.
#pragma once

#include <cstdint>

namespace flatgrad::kernels {

// round(steps) + zero, with ties to even, held to [low, high]. All three fit the result's dtype,
// which is int8 or uint8.
struct Levels {
  int zero;
  int low;
  int high;
};

// An exclusive or with this makes signed bytes unsigned, or the reverse, and keeps their distances.
inline constexpr uint8_t kSignBit = 0x80;

}  // namespace flatgrad::kernels
