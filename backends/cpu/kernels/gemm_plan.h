// Decides how a matrix product is computed and cut. The choice depends on shapes, strides and the
// instruction set alone, never on timing or on the number of threads.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cpu/kernels/coded_matrix.h"
#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/pieces.h"

namespace flatgrad::kernels {

struct GemmBatchAxis {
  int64_t count;
  int64_t a_step;  // 0 broadcasts.
  int64_t b_step;
};

// c [batch..., m, n] = a [batch..., m, k] x b [batch..., k, n], for a dense c. Any size may be 0.
struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;
  Steps a;
  Steps b;
  std::vector<GemmBatchAxis> batch;  // Outermost first.
  bool b_packed = false;             // b is one matrix from PackRight, and its steps are ignored.

  // The rest is for float alone.
  std::optional<Coding> b_coding;  // b is one coded matrix, and its steps are ignored.
  bool b_transposed = false;       // It is the transpose of that.
  bool rounds = false;             // The operands may be rounded to bfloat16 (PairBlocks).
  bool rounds_to_bytes = false;    // a may be, if b has codes (CodedByteProduct).

  bool b_is_laid_out() const { return b_packed || b_coding; }
};

enum class GemmMethod : uint8_t {
  kPack,         // Register tiles over blocks of b that each thread packs, or decodes, for itself.
  kPrepacked,    // The same, over blocks from PackRight.
  kInPlace,      // Register tiles over b where it lies: it is small, or meets few rows.
  kRowDots,      // Dot products of a few rows with the columns of a transposed b.
  kColumnDots,   // Dot products of a few columns with the rows of a.
  kDecodeTiles,  // A few rows, with a coded b that is decoded in registers.
  kByteTiles,    // Rows as bytes, with the codes of b where they lie.
};

inline constexpr double kMinTaskWork = 150'000;  // Multiply-adds: about 1 us.

struct GemmPlan {
  // With batch axes merged into each other and into m where they can be, and `rounds` only if it
  // does.
  GemmShape shape;
  bool swapped = false;  // The result is one column, computed as the row b' x a'.
  GemmMethod method = GemmMethod::kPack;
  double work = 0;  // The multiply-adds that would take as long.
  bool packs_left = false;
  bool is_one_block = false;  // And too little work to share.

  int64_t block_depth = 1;
  int64_t block_columns = 1;  // At most.
  int64_t right_room = 0;     // Elements of thread scratch for b, and after them for a.
  int64_t left_room = 0;

  // The parts for which an epilogue keeps its sums. Without such sums, threads may share the result
  // out in any whole units. If the depth is cut nothing else is, and partial products are summed.
  Cut batches;
  Cut rows;
  Cut columns;
  Cut depths;
};

GemmPlan PlanGemm(GemmShape shape, const GemmGeometry& geometry);

// The depth of each block of a packed right operand with `k` rows.
int64_t PackedBlockDepth(int64_t k);

// The rows of a block this wide that are finished at a time, for the epilogue.
int64_t BlockRows(int64_t columns);

}  // namespace flatgrad::kernels
