// Integers of 2 or 4 bits, which files pack into bytes with the first in the lowest bits.
#pragma once

#include <string>

#include "graph/tensor.h"

namespace flatgrad::importers {

// One byte for each, as `type` must have. Refuses (refusal.h) too few or too many `bytes`.
Tensor UnpackIntegers(absl::string_view bytes, int bits, bool is_signed, const TensorType& type);

// The reverse.
std::string PackIntegers(const Tensor& integers, int bits);

}  // namespace flatgrad::importers
