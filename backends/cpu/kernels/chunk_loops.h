// A float matrix product in chunks of depth, which skips the zeros of its left operand.
//
// After a ReLU, over half of the numbers are zeros. So each row of a chunk has a mask of those that
// are not, and a row that visits only these still keeps the multipliers busy, as long as the right
// operand's chunk is in the L1 cache. A chunk with few zeros takes a register tile instead, and so
// does one whose right operand is not finite, since 0 x inf is NaN. Both ways give the same bits.
//
// Depth counts *words*, which are floats or else pairs of bfloat16 (narrow_dots-inl.h).
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/gemm_block.h"

namespace flatgrad::kernels {

inline constexpr int64_t kChunkWords = 64;   // The bits of a mask.
inline constexpr int64_t kChunkVectors = 8;  // Of columns: 32 KiB with AVX-512.
inline constexpr int64_t kSpareRows = 5;     // So many rows after those of `a` may be read.

// c[c_rows[i] + j] = the sum over k, in order, of a(i, k) * b[k * b_step + j].
struct ChunkProduct {
  Matrix<float> a;
  const uint64_t* masks;  // Bit k of masks[i] is set unless a(i, k) is zero.
  const float* b;         // In whole vectors.
  int64_t b_step;
  float* c;
  const int64_t* c_rows;
  int64_t rows;
  int64_t columns;
  int64_t words;
  bool accumulate;
  Errands* errands;
  int64_t errand_lines;  // How many of them to do for each row.
};

struct ChunkLoops {
  int64_t word_size;  // The numbers in a word.

  void (*multiply)(const ChunkProduct& product);
  // Makes chunks of x [rows, depth], whose depth is dense. Row i of chunk c has masks[c * step +
  // i], and its words start at kChunkWords times that index in `words`.
  void (*gather)(const Matrix<float>& x, int64_t rows, int64_t depth, float* words, uint64_t* masks,
                 int64_t step);
  // Makes words down the columns of x [depth, columns], which are dense. Their rows lie `step`
  // apart, in whole vectors, and may take the place of x.
  void (*stack)(const Matrix<float>& x, int64_t depth, int64_t columns, float* words, int64_t step);
  // Makes a mask for each column of one chunk of those, in whole vectors.
  void (*mask_columns)(const float* words, int64_t step, int64_t depth, int64_t columns,
                       uint64_t* masks);
};

// For the best instruction set of this CPU. There are `pairs` where FindPairBlocks() has them.
const ChunkLoops& FindChunkLoops(bool pairs);

}  // namespace flatgrad::kernels
