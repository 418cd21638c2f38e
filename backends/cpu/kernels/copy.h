// Copies between any two strided layouts.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flatgrad::kernels {

// Distances in elements. Either may be negative, and in a source 0, which repeats.
struct Steps {
  int64_t row;
  int64_t column;
};

// Copies exactly rows x columns elements, touching nothing else. The two must not overlap. Dense
// rows (short ones too), repeated columns and transposes run on vectors.
using CopyLoop = void (*)(std::byte* to, Steps to_steps, const std::byte* from, Steps from_steps,
                          int64_t rows, int64_t columns);

// For elements of 1, 2, 4 or 8 bytes.
CopyLoop FindCopyLoop(int element_bytes);

}  // namespace flatgrad::kernels
