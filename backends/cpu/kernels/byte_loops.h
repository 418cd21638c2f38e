// What byte_layer.cc asks of each instruction set. Internal.
//
// Weights are packed in *panels* of four vectors of columns, of which a matrix's last may have
// fewer. A panel holds, for each column, the int32 sum of its weights less their zero point; then
// those zero points; then the weights, as signed bytes in the order of the dot product. Since
//   sum((x - xz) (w - wz)) = sum(x w) - xz sum(w - wz) - wz sum(x),
// the loops multiply raw bytes, and start from the other two terms.
#pragma once

#include "backends/cpu/kernels/byte_layer.h"

namespace flatgrad::kernels {

inline constexpr int kByteRows = 6;   // Of a register tile.
inline constexpr int kStripUnit = 8;  // The sums that a depthwise tile keeps in flight.

// For one column of a panel.
constexpr int64_t PackedColumnBytes(int64_t depth) {
  return 2 * int64_t{sizeof(int32_t)} + RoundUp(depth, 4);
}

struct ByteCell {
  const ByteLayer& layer;
  const ByteOperands& operands;
  const std::byte* panel;
  Block block;  // Of the result.
  int64_t group;
  std::byte* scratch;
  // Memory that is worth asking for while the cell is computed. The first is its result's.
  absl::Span<const Footprint> wanted;
  // What the scratch holds from the cell before, which had the same rows and group.
  bool has_windows = false;
  bool has_window_sums = false;
};

// The scratch of `multiply` has the sums of a cell, the sum of each window, and the windows.
inline constexpr int64_t kMaxCellRows = 264;
inline constexpr int64_t kMaxCellSums = 66 * 64;  // 17 KiB, which leaves L1 room for the weights.
inline constexpr int64_t kWindowSumsOffset = kMaxCellSums * sizeof(int32_t);
inline constexpr int64_t kWindowsOffset =
    kWindowSumsOffset + RoundUp(kMaxCellRows * sizeof(int32_t), kAlignmentBytes);

}  // namespace flatgrad::kernels
