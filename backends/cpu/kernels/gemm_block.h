// The serial pieces of the matrix product, for float and double: packing and multiplying blocks
// that fit in cache. gemm.h builds whole products from them, as do convolutions, attention and
// recurrences. They allocate nothing, and touch nothing outside the stated rows and columns.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/epilogue.h"
#include "base/memory.h"

namespace flatgrad::kernels {

// Element (i, j) is data[i * steps.row + j * steps.column]. Steps may be 0 or negative.
template <typename T>
struct Matrix {
  const T* data;
  Steps steps;

  Matrix From(int64_t row, int64_t column) const {
    return {data + row * steps.row + column * steps.column, steps};
  }
  Matrix Transposed() const { return {data, {steps.column, steps.row}}; }
};

// Memory to prefetch during a product, one cache line for each step of depth, where the waiting
// costs nothing.
class Errands {
 public:
  struct Lines {
    const std::byte* first;
    int64_t step_bytes;
    int64_t count;
  };

  // The last to be added is done first. Those that find no room are dropped.
  void Add(const Footprint& footprint, int64_t rows) {
    const int64_t lines = DivideRoundingUp(footprint.bytes, kAlignmentBytes);
    if (count_ == kMaxErrands || rows <= 0 || lines <= 0) return;
    // The product's loop starts anew for each run, so narrow rows are walked downwards.
    errands_[count_++] =
        lines >= std::min<int64_t>(rows, 8)
            ? Errand{{footprint.data, kAlignmentBytes, lines}, footprint.row_bytes, rows}
            : Errand{{footprint.data, footprint.row_bytes, rows}, kAlignmentBytes, lines};
  }

  bool empty() const { return count_ == 0; }

  // Up to `most` lines.
  Lines Take(int64_t most) {
    Errand& errand = errands_[count_ - 1];
    const Lines lines = {errand.run.first + errand.done * errand.run.step_bytes,
                         errand.run.step_bytes, std::min(most, errand.run.count - errand.done)};
    errand.done += lines.count;
    if (errand.done < errand.run.count) return lines;
    errand.done = 0;
    errand.run.first += errand.run_step_bytes;
    if (--errand.runs == 0) --count_;
    return lines;
  }

 private:
  static constexpr int kMaxErrands = Epilogue::kMaxFootprints + 2;

  struct Errand {
    Lines run;
    int64_t run_step_bytes;
    int64_t runs;
    int64_t done;  // Of this run.
  };

  Errand errands_[kMaxErrands];
  int count_ = 0;
};

template <typename T>
Footprint FootprintOf(const T* data, int64_t columns, int64_t row_step) {
  constexpr int64_t kBytes = sizeof(T);
  return {reinterpret_cast<const std::byte*>(data), columns * kBytes, row_step * kBytes};
}

// A right operand, cut into panels of GemmGeometry::panel_columns adjacent columns. A narrower last
// panel is the edge, whose rows are padded to whole vectors.
template <typename T>
struct Panels {
  const T* data;
  int64_t row_step;
  int64_t panel_step;
  const T* edge;
  int64_t edge_row_step;
  Errands* errands = nullptr;

  // The part that starts at this row and panel. A product may use any number of its rows, and
  // either whole panels or all the columns that are left.
  Panels From(int64_t row, int64_t panel) const {
    return {data + row * row_step + panel * panel_step, row_step, panel_step,
            edge + row * edge_row_step, edge_row_step};
  }
};

// The sizes that follow from an instruction set and an element type.
struct GemmGeometry {
  int element_bytes;
  int lanes;
  int tile_rows;
  int panel_columns;
  int block_elements;  // A packed block of this size stays in the L2 cache while it is used.

  int64_t PackedElements(int64_t depth, int64_t columns) const {
    return depth * RoundUp(columns, lanes);
  }
  // The room that multiply_packing_left needs.
  static int64_t LeftElements(int64_t depth) { return (kLeftRows + 6) * (depth + 16); }

  static constexpr int kLeftRows = 48;  // Whole tiles and whole cache lines.
};

// Calls visit(row, count) for the groups of rows in which a left operand is packed. A tile of one
// or two rows would be slow, so the last two groups share what is left.
template <typename Visit>
void ForLeftRows(int64_t rows, const Visit& visit) {
  constexpr int64_t kRows = GemmGeometry::kLeftRows;
  for (int64_t row = 0, count = 0; row < rows; row += count) {
    const int64_t left = rows - row;
    count = left <= kRows ? left : left < kRows + 6 ? kRows / 2 : kRows;
    visit(row, count);
  }
}

template <typename T>
struct GemmBlocks : GemmGeometry {
  // Copies b [depth, columns] to `packed`, which holds PackedElements and is best 64-byte aligned.
  Panels<T> (*pack)(const Matrix<T>& b, int64_t depth, int64_t columns, T* packed);
  // Leaves a `b` with a column step of 1 where it is, and packs only its edge, which takes at most
  // depth * panel_columns. For a b that fits in the L1 cache, or that few rows will meet.
  Panels<T> (*pack_edge)(const Matrix<T>& b, int64_t depth, int64_t columns, T* packed);

  // c [rows, columns] = a [rows, depth] x b, added to c if `accumulate`. It reads a once and b for
  // every tile of rows, so b should be within block_elements; depths of 128 to 512 run best.
  void (*multiply)(const Matrix<T>& a, const Panels<T>& b, T* c, int64_t c_row_step, int64_t rows,
                   int64_t columns, int64_t depth, bool accumulate);
  // The same bits, but faster for a large transposed `a`, with a row step of 1, which it first
  // gathers in `room`.
  void (*multiply_packing_left)(const Matrix<T>& a, const Panels<T>& b, T* c, int64_t c_row_step,
                                int64_t rows, int64_t columns, int64_t depth, bool accumulate,
                                T* room);

  // c(i, j) = the dot product of x's row i and y's row j, added to c if `accumulate`. Both have a
  // column step of 1, and nothing is packed. It reads y once, so x should be the smaller.
  void (*dots)(const Matrix<T>& x, const Matrix<T>& y, T* c, Steps c_steps, int64_t x_rows,
               int64_t y_rows, int64_t depth, bool accumulate);

  // What `pack` returned when it filled `packed`.
  Panels<T> Packed(const T* packed, int64_t depth, int64_t columns) const {
    const int64_t edge_columns = columns & (panel_columns - 1);
    return {packed, panel_columns, depth * panel_columns, packed + depth * (columns - edge_columns),
            (edge_columns + lanes - 1) & -int64_t{lanes}};
  }
  // `count` of those columns from `first`, a whole vector. Unless that starts a panel, they end
  // within it.
  Panels<T> Packed(const T* packed, int64_t depth, int64_t columns, int64_t first,
                   int64_t count) const {
    Panels<T> panels = Packed(packed, depth, columns);
    const int64_t inside = first & (panel_columns - 1);
    const int64_t last = first - inside + (count & -int64_t{panel_columns});
    panels.data += (first - inside) * depth;
    panels.edge = packed + last * depth + inside;
    if (last + panel_columns <= columns) panels.edge_row_step = panel_columns;
    return panels;
  }
};

// For the best instruction set of this CPU. Look them up once, when a kernel is made.
template <typename T>
const GemmBlocks<T>& FindGemmBlocks();
template <>
const GemmBlocks<float>& FindGemmBlocks();
template <>
const GemmBlocks<double>& FindGemmBlocks();

constexpr int64_t PairsIn(int64_t depth) { return (depth + 1) / 2; }

// The pieces of a product that rounds its operands to bfloat16, and sums in float32. Two steps of
// depth share the place of a float, as a pair, so the geometry is float's at half the depth.
struct PairBlocks {
  // Gives a [rows, PairsIn(depth)], in `room`, which holds LeftElements.
  Matrix<float> (*round_left)(const Matrix<float>& a, int64_t rows, int64_t depth, float* room);
  // As GemmBlocks::pack, to PackedElements(PairsIn(depth), columns).
  Panels<float> (*pack)(const Matrix<float>& b, int64_t depth, int64_t columns, float* packed);
  // As GemmBlocks::multiply, on the results of those two.
  void (*multiply)(const Matrix<float>& a, const Panels<float>& b, float* c, int64_t c_row_step,
                   int64_t rows, int64_t columns, int64_t pairs, bool accumulate);

  static int64_t LeftElements(int64_t rows, int64_t depth) {
    return RoundUp(rows, 16) * RoundUp(PairsIn(depth), 16);
  }
};

// Null on a CPU where that is no faster than float32.
const PairBlocks* FindPairBlocks();

}  // namespace flatgrad::kernels
