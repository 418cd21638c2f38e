// The loops of convolution over planes, one for each channel, in which lanes run along the pixels.
// Term k of pixel i is x[offsets[k] + i].
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/per_float.h"

namespace flatgrad::kernels {

template <typename T>
struct PlanarProduct {
  const T* x;
  const int64_t* offsets;
  int64_t terms;
  int64_t filters;
  int64_t pixels;  // Whole vectors.
  int64_t y_step;  // From one filter's plane to the next.
};

template <typename T>
struct PlanarLoops {
  // y[f][i] = the sum over k of w[f * terms + k] * x[offsets[k] + i].
  void (*filter)(const PlanarProduct<T>& product, const T* w, T* y);
  // dw[f * terms + k] += the sum over i of dy[f][i] * x[offsets[k] + i].
  void (*correlate)(const PlanarProduct<T>& product, const T* dy, T* dw);
};

// For the best instruction set of this CPU.
PerFloat<PlanarLoops> FindPlanarLoops();

}  // namespace flatgrad::kernels
