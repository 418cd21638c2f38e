// A float matrix product in chunks of depth, which skips the zeros of its left operand.
//
// After a ReLU, over half of the numbers are zeros. So each row of a chunk gets a mask of those
// that are not, and a row that visits only these still keeps the multipliers busy, as long as the
// right operand's chunk is in the L1 cache. A chunk with few zeros takes a register tile instead,
// and so does one whose right operand is not finite, since 0 x inf is NaN. Both give the same bits.
//
// Depth counts *words*, which are floats or else pairs of bfloat16 (narrow_dots-inl.h).
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/indexed_product.h"

namespace flatgrad::kernels {

inline constexpr int64_t kChunkWords = 64;   // The bits of a mask.
inline constexpr int64_t kChunkVectors = 8;  // Of columns: 32 KiB with AVX-512.

// A grid's columns (conv_grid.h) are slivers of a chunk's width, for when there are more threads
// than panels.
inline constexpr int64_t kSlivers = 4;
// In the time of one row of one sliver, some 25 cycles at half zeros: gathering a row and starting
// its sums, and bringing a sliver of the right operand from the outer caches.
inline constexpr double kRowCost = 1.5;
inline constexpr double kSliverCost = 12;

// 0, step, 2 step, and so on.
inline std::vector<int64_t> Multiples(int64_t count, int64_t step) {
  std::vector<int64_t> multiples(count);
  for (int64_t i = 0; i < count; ++i) multiples[i] = i * step;
  return multiples;
}

// The vector loops beneath Chunks.
struct ChunkLoops {
  // Returns false, with nothing done, unless skipping is right and faster.
  bool (*multiply_nonzeros)(const IndexedProduct<float>& product, bool transposed);
  // Makes words down the columns of x [depth, columns], which are dense. Their rows lie `step`
  // apart, in whole vectors, and may take the place of x.
  void (*stack)(const Matrix<float>& x, int64_t depth, int64_t columns, float* words, int64_t step);
};

// For the best instruction set of this CPU. There are `pairs` where FindPairBlocks() has them.
class Chunks : public ChunkLoops {
 public:
  explicit Chunks(bool pairs);

  int64_t word_size() const { return word_size_; }  // In numbers.
  int64_t lanes() const { return blocks_.lanes; }
  int64_t panel_columns() const { return kChunkVectors * blocks_.lanes; }

  // One chunk, which must have a `b_step` and `fetching`. The words of each of its rows are
  // adjacent, or if it is `transposed` the rows themselves are, in whole vectors.
  void Multiply(IndexedProduct<float> product, bool transposed) const;

 private:
  const GemmGeometry& blocks_ = FindGemmBlocks<float>();
  int64_t word_size_;
  IndexedLoops<float> tiles_;
};

}  // namespace flatgrad::kernels
