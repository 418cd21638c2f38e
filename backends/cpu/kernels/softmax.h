// Softmax, its relatives and their gradients, along dense float32 rows of at least one column.
//
// A loop reads its rows from memory once, and a row's result depends on that row alone, so callers
// may split the rows in any way. An entry of -inf has probability 0, as has one more than 87 below
// the largest. A row that holds NaN or +inf, or only -inf, gives NaN. A row whose upstream is all
// zero has a zero gradient even then.
#pragma once

#include <cstdint>

namespace flatgrad::kernels {

// What the gradient of a row's cross-entropy needs: softmax(x) = exp(x - largest) * inverse_sum.
struct SoftmaxScale {
  float largest;
  float inverse_sum;
};

struct SoftmaxLoops {
  using Forward = void (*)(const float* x, float* y, int64_t rows, int64_t columns);
  using Backward = void (*)(const float* y, const float* upstream, float* dx, int64_t rows,
                            int64_t columns);

  Forward softmax;
  Backward softmax_bp;
  Forward log_softmax;
  Backward log_softmax_bp;

  // losses[r] = -log_softmax(x[r])[labels[r]], or 0 with no gradient for a label that is not a
  // column. Either output may be null.
  void (*cross_entropy)(const float* x, const int64_t* labels, float* losses, SoftmaxScale* scales,
                        int64_t rows, int64_t columns);
  void (*cross_entropy_bp)(const float* x, const int64_t* labels, const SoftmaxScale* scales,
                           const float* upstream, float* dx, int64_t rows, int64_t columns);
};

SoftmaxLoops FindSoftmaxLoops();

}  // namespace flatgrad::kernels
