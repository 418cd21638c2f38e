// Cutting a length into pieces, for caches and for threads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/memory.h"
#include "ops/primitives/window.h"

namespace flatgrad::kernels {

using primitives::Interval;

// Piece `index` of [0, size) in pieces of `length`, of which the last may be shorter.
inline Interval Piece(int64_t size, int64_t length, int64_t index) {
  return {index * length, std::min(size, (index + 1) * length)};
}

// The shortest length, in whole units, that cuts `size` into as few pieces as `most` does.
inline int64_t EvenLength(int64_t size, int64_t most, int64_t unit = 1) {
  if (size <= 0) return unit;
  const int64_t pieces = DivideRoundingUp(size, std::max(unit, most / unit * unit));
  return RoundUp(DivideRoundingUp(size, pieces), unit);
}

// For row-wise kernels. A part takes about 5 us, against the 1 us that a split costs. Each row has
// a fixed cost of about 24 elements.
constexpr int64_t RowsPerPart(int64_t columns) {
  return std::max<int64_t>(1, 12288 / (columns + 24));
}

// Where a piece starts in an array that may be null.
template <typename T>
T* Offset(T* pointer, int64_t elements) {
  return pointer == nullptr ? nullptr : pointer + elements;
}

// Cuts [0, size) into `parts` nearly equal ranges of whole units.
struct Cut {
  int64_t size = 0;
  int64_t unit = 1;
  int64_t parts = 1;

  int64_t Begin(int64_t part) const {
    if (part == 0) return 0;
    return part == parts ? size : DivideRoundingUp(size, unit) * part / parts * unit;
  }
  Interval Part(int64_t part) const { return {Begin(part), Begin(part + 1)}; }
};

}  // namespace flatgrad::kernels
