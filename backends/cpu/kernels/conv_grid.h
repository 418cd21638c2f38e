// Shares the result of a convolution among threads.
//
// A kernel describes its result as rows and columns, in units of its own, and must compute the same
// bits in any rectangle of them. The grid cuts it into the rectangles that suit the count of
// threads. An epilogue that keeps sums needs the same blocks for any count, so for one of those a
// rectangle is made of whole cells, which depend on shapes alone and are its parts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/kernels/workers.h"

namespace flatgrad::kernels {

class Grid {
 public:
  struct Layout {
    int64_t rows = 1;
    int64_t columns = 1;
    int64_t layers = 1;        // Results of this size, such as partial sums.
    int64_t block_rows = 1;    // The most that the kernel takes at once.
    int64_t column_group = 1;  // A power of two. Blocks have whole groups, or lie within one.
    int64_t pixels = 1;        // The rows that an epilogue sees, or fewer, for fewer cells.
    // What each row and each column adds to a block's time, if one row of one column takes 1.
    double row_cost = 0;
    double column_cost = 0;
  };

  struct Rectangle {
    Interval rows;
    Interval columns;
    int64_t layer = 0;
  };

  Grid() = default;
  explicit Grid(const Layout& layout);

  // All but the scratch.
  Needs needs() const;

  // Calls `compute` for blocks that cover the result once. `epilogue` may be null.
  void Run(const Workers& workers, const Epilogue* epilogue,
           absl::FunctionRef<void(const Rectangle& block, std::byte* scratch)> compute) const;

  // Cuts what is `done` as the epilogue must get it. That is a block, or each of its column groups
  // in turn.
  void ForEachPart(const Epilogue& epilogue, const Rectangle& done,
                   absl::FunctionRef<void(int64_t part, const Rectangle&)> finish) const;

 private:
  struct Cells {
    int64_t down = 1;
    int64_t width = 1;
    int64_t blocks = 1;  // In each, from top to bottom.
  };

  struct Tasks {
    int64_t down = 1;
    int64_t width = 1;
    double time = 0;  // Until the last thread is done.
  };

  double TimeOf(int64_t rows, int64_t columns) const;
  int64_t WidthFor(int64_t strips, int64_t unit) const;
  Tasks ChooseTasks(const Cells& cells, int64_t threads) const;

  Layout layout_;
  Cells cells_;
};

}  // namespace flatgrad::kernels
