// Folds tiles into accumulators. Sizes are exact here: a loop reads nothing past `columns`.
#pragma once

#include "backends/cpu/kernels/elementwise.h"

namespace flatgrad::kernels {

using ops::ReduceOp;

// Accumulators take 8 bytes: double for floats, so that long sums stay accurate, and the element's
// own type for integers. Within one tile of at most a few thousand elements, a float32 sum may be
// kept in float32. Steps count accumulators or elements, not bytes.
struct ReduceLoops {
  // Sets `count` accumulators to the op's identity.
  void (*start)(std::byte* accumulators, int64_t count);
  // Folds row r into accumulators[r * step]; a step of 0 folds the whole tile into one.
  void (*fold_rows)(std::byte* accumulators, int64_t step, const Tile& tile, int64_t rows,
                    int64_t columns);
  // Folds column c into accumulators[c * step], for a step of at least 1.
  void (*fold_columns)(std::byte* accumulators, int64_t step, const Tile& tile, int64_t rows,
                       int64_t columns);
  // out[i] = the fold of accumulators[i + p * part_step] for p = 0 .. parts - 1 in that order,
  // rounded to the element type.
  void (*finish)(std::byte* out, const std::byte* accumulators, int64_t count, int64_t parts,
                 int64_t part_step);
};

// For float32, float64, int64 and uint64.
ReduceLoops FindReduceLoops(ReduceOp op, DType dtype);
// Sums the squares of float32 tiles, all in float64, as norms do.
ReduceLoops FindSquareLoops();

}  // namespace flatgrad::kernels
