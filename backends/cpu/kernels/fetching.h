// Memory that a kernel will soon want, and asks for a few cache lines at a time between the steps
// of its arithmetic, so that neither waits for the other.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/pieces.h"

namespace flatgrad::kernels {

class Fetching {
 public:
  // Adds some of the rows. The last to be added is fetched first.
  void Add(const Footprint& footprint, Interval rows) {
    if (rows.size() <= 0) return;
    Footprint from = footprint;
    from.data += rows.begin * footprint.row_bytes;
    const bool adjacent = from.bytes == from.row_bytes;
    if (adjacent) from.bytes *= rows.size();
    errands_.Add(from, adjacent ? 1 : rows.size());
    lines_ += (adjacent ? 1 : rows.size()) * DivideRoundingUp(from.bytes, kAlignmentBytes);
  }

  // Adds what an epilogue will touch for a block, but for the kernel's own result at `corner`.
  void AddOperands(const Epilogue& epilogue, const Block& block, const void* corner) {
    Footprint footprints[Epilogue::kMaxFootprints];
    const int count = epilogue.Footprints(block, footprints);
    for (int i = 0; i < count; ++i) {
      if (footprints[i].data != corner) Add(footprints[i], {0, block.rows});
    }
  }

  // Shares what has been added among so many steps, with at most `most_lines` in each.
  void SpreadOver(int64_t steps, int64_t most_lines) {
    step_lines_ = std::min(most_lines, DivideRoundingUp(lines_, steps));
  }

  // Starts to bring the share of some steps into the L2 cache.
  [[gnu::always_inline]] void Step(int64_t steps = 1) {
    for (int64_t left = steps * step_lines_; left > 0 && !errands_.empty();) {
      const Errands::Lines lines = errands_.Take(left);
      for (int64_t i = 0; i < lines.count; ++i) {
        __builtin_prefetch(lines.first + i * lines.step_bytes, 0, 2);
      }
      left -= lines.count;
    }
  }

 private:
  Errands errands_;
  int64_t lines_ = 0;
  int64_t step_lines_ = 0;
};

}  // namespace flatgrad::kernels
