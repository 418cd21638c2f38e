// The element-wise part of attention, on one tile of scores.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/attention.h"

namespace flatgrad::kernels {

inline constexpr int64_t kMaxTileQueries = 128;
inline constexpr int64_t kMaxTileKeys = 256;

// Products of queries and keys. Rows are padded to a multiple of 16, and the padding is
// overwritten.
struct ScoreTile {
  float* scores;
  int64_t row_step;
  int64_t queries;
  int64_t keys;
  int64_t diagonal;  // Row i sees only the keys up to diagonal + i.
  float scale;
  MaskKind mask_kind;
  const std::byte* mask;  // At the tile's corner.
  Steps mask_steps;
};

// A softmax that has seen only some of its scores.
struct RunningSoftmax {
  float max;
  float sum;  // Of exp(score - max).
};

struct ScoreLoops {
  // Turns the tile into exp(score - max) for each row's new max. Unless this is the `first` tile,
  // it rescales the rows of y [queries, width] from the old max to the new.
  void (*exponentiate)(const ScoreTile& tile, RunningSoftmax* rows, bool first, float* y,
                       int64_t y_step, int64_t width);
  void (*scale_row)(float* row, int64_t count, float factor);
  bool (*all_finite)(const float* rows, int64_t row_step, int64_t count, int64_t width);
  // Turns the tile into probabilities p, and `d` (laid out alike) from their gradient into that of
  // the products, scale * p (d - delta). Without the scale it also goes to `d_mask`, unless null.
  // Both are 0 for a hidden key, whatever the tile and `d` hold.
  void (*differentiate)(const ScoreTile& tile, const SoftmaxRow* rows, const float* deltas,
                        float* d, float* d_mask, int64_t d_mask_step);
};

const ScoreLoops& FindScoreLoops();

}  // namespace flatgrad::kernels
