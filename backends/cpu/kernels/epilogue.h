// How a kernel hands finished blocks of its result to fused element-wise work, while they are still
// in cache.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flatgrad::kernels {

// A rectangle of the result, seen as a dense matrix whose rows are its last axis.
struct Block {
  int64_t row;
  int64_t rows;
  int64_t column;
  int64_t columns;
};

// Some memory for each row of a block.
struct Footprint {
  const std::byte* data;
  int64_t bytes;      // In each row.
  int64_t row_bytes;  // From one row to the next.
};

class Epilogue {
 public:
  // The kernel calls this once for every element, after its last write to it, and never reads that
  // element again: the epilogue may overwrite it. Blocks of 8 to 64 KiB whose width is a multiple
  // of 16, or the whole row, run best.
  //
  // `scratch` is the one that Workers::For gave to this thread; the epilogue leaves the kernel's
  // share of it alone. `part` matters only if the epilogue HasSums().
  virtual void Run(int64_t part, const Block& block, std::byte* scratch) const = 0;

  // Without sums, the kernel may cut its result as it likes, by the count of threads too. Sums are
  // kept for each part. Then `part` is below the count that the kernel declared, blocks of one part
  // come from one thread at a time, and a part's blocks and their order depend on shapes alone.
  virtual bool HasSums() const { return true; }

  // Lists what Run will touch for `block` that is unlikely to be in cache, and returns the count,
  // up to kMaxFootprints. A kernel may ask for that memory while it still computes the block.
  virtual int Footprints(const Block& /*block*/, Footprint* /*footprints*/) const { return 0; }
  static constexpr int kMaxFootprints = 10;

 protected:
  ~Epilogue() = default;
};

}  // namespace flatgrad::kernels
