// The rules of attention's masks (ops/primitives/attention.h), as expressions in CUDA C.
#pragma once

#include "backends/cuda/code/emission.h"
#include "ops/primitives/attention.h"

namespace flatgrad::cuda {

// The expressions use `query`, `key` and their product `x`. None knows of a causal mask.
struct MaskText {
  // For the inputs from `first` on, which are [heads..., queries, keys]. The coordinates i0, i1,
  // ... of the head must come before the declarations.
  MaskText(const primitives::Attention& rules, const Emission& emission, size_t first,
           PieceWriter& writer);

  std::string declarations;
  std::string score;
  std::string hides = "false";
  std::string fills = "false";
};

}  // namespace flatgrad::cuda
