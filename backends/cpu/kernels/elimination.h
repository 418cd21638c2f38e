// The loop of ops/primitives/elimination.h. One thread works on each matrix.
#pragma once

#include <cstddef>

#include "backends/cpu/kernels/workers.h"
#include "graph/shape.h"

namespace flatgrad::kernels {

void Eliminate(const TensorType& type, bool cofactors, const std::byte* x, std::byte* result,
               const Workers& workers);
int64_t EliminateScratchBytes(const TensorType& type);  // For each thread.

}  // namespace flatgrad::kernels
