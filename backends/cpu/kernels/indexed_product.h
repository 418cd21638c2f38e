// A matrix product whose left operand is read, and whose result is written, through tables of
// offsets. It is the inner loop of direct convolution, which thereby needs no unfolded input.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/fetching.h"
#include "backends/cpu/kernels/per_float.h"

namespace flatgrad::kernels {

// To fetch for each row: more than memory delivers in its time.
inline constexpr int64_t kMostRowLines = 16;

// c[c_rows[i] + j] = the sum over k, in order, of a[a_rows[i] + a_depths[k]] * b[k][j].
template <typename T>
struct IndexedProduct {
  const T* a;
  const int64_t* a_rows;
  const int64_t* a_depths;
  const T* b;          // One panel (gemm_block.h), whose rows are padded to whole vectors.
  int64_t b_step = 0;  // Between those, unless they are adjacent.
  T* c;
  const int64_t* c_rows;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool accumulate;               // Adds to c, row by row, so that rows may overlap.
  Fetching* fetching = nullptr;  // Each row is one of its steps.
};

template <typename T>
struct IndexedLoops {
  void (*multiply)(const IndexedProduct<T>& product);
};

// For the best instruction set of this CPU.
PerFloat<IndexedLoops> FindIndexedLoops();
// The same on pairs of bfloat16, where FindPairBlocks() has them.
IndexedLoops<float> FindIndexedPairLoops();

}  // namespace flatgrad::kernels
