// The loop of ops/primitives/bilinear.h, for float32.
#pragma once

#include "backends/cpu/kernels/workers.h"
#include "graph/shape.h"

namespace flatgrad::kernels {

void Bilinear(const Shape& shape, const float* images, int64_t count, const float* rows,
              const float* columns, float* samples, const Workers& workers);

}  // namespace flatgrad::kernels
