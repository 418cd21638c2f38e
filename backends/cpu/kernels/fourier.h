// The loop of ops/primitives/fourier.h, for float32. Each lane of a vector transforms a row of its
// own, so rows never meet. Run allocates nothing.
#pragma once

#include <complex>
#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/fourier.h"

namespace flatgrad::kernels {

struct Fourier {
  Fourier(const primitives::Fourier& primitive, const Shape& input);

  int64_t ScratchBytes() const;  // For each thread.
  void Run(const float* x, float* y, const Workers& workers) const;

  primitives::Fourier how;
  Shape shape;
  bool halves;  // A real row of even length is read as a complex one of half that.
  std::vector<std::complex<float>> roots;  // The powers of the first, in the transform's direction.
};

}  // namespace flatgrad::kernels
