// The loop of ops/primitives/fold.h. One thread works on each image.
#pragma once

#include <cstddef>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/window.h"

namespace flatgrad::kernels {

void Fold(const primitives::Window& window, const TensorType& type, const std::byte* x,
          std::byte* y, const Workers& workers);

}  // namespace flatgrad::kernels
