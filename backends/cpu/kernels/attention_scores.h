// The element-wise part of attention. It works on tiles: matrices whose rows start kTileWidth
// elements apart. A loop may touch a row up to the end of the vector that holds its last column.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "backends/cpu/kernels/attention.h"

namespace flatgrad::kernels {

inline constexpr int64_t kTileWidth = 64;

// Both are NaN if any element is.
struct Extremes {
  float least;
  float greatest;

  float Magnitude() const { return std::max(-least, greatest); }
};

// Up to kTileWidth softmaxes, which have seen only some of their scores.
struct RunningSoftmax {
  alignas(kAlignmentBytes) float max[kTileWidth];
  alignas(kAlignmentBytes) float sum[kTileWidth];    // Of exp(score - max).
  alignas(kAlignmentBytes) float decay[kTileWidth];  // What the latest max made of earlier terms.

  explicit RunningSoftmax(int64_t count) {
    std::fill_n(max, count, -INFINITY);
    std::fill_n(sum, count, 0.0F);
  }
};

// What the backward pass knows of each of a tile's queries.
struct QueryTerms {
  alignas(kAlignmentBytes) float shift[kTileWidth];  // Those of SoftmaxRow.
  alignas(kAlignmentBytes) float factor[kTileWidth];
  alignas(kAlignmentBytes) float delta[kTileWidth];  // The product of its result and upstream.
};

struct ScoreLoops {
  // These three take any matrix that is not empty, and touch nothing else.
  Extremes (*extremes)(Matrix<float> x, int64_t rows, int64_t columns);
  Extremes (*byte_extremes)(Matrix<uint8_t> x, int64_t rows, int64_t columns);
  void (*dot_rows)(const Matrix<float>& a, const Matrix<float>& b, int64_t rows, int64_t columns,
                   float* sums);

  // The products of dense rows q with keys that have a column step of 1, four columns at a time.
  // The bits of each do not depend on its place. With each key it fetches that row of `next`.
  void (*dot_keys)(const float* q, int64_t rows, const Matrix<float>& k, int64_t keys,
                   int64_t depth, float* tile, const Footprint& next);

  void (*add)(float* tile, const float* terms, int64_t rows, int64_t columns);
  void (*replace_unseen)(float* tile, const uint8_t* seen, float by, int64_t rows, int64_t columns);
  void (*scale_columns)(float* tile, const float* factors, int64_t rows, int64_t columns);

  // Turn the tile into exp(score - max), for the new max of the softmax of each column or row.
  void (*exponentiate_columns)(float* tile, int64_t rows, int64_t columns, RunningSoftmax& softmax);
  void (*exponentiate_rows)(float* tile, int64_t rows, int64_t columns, RunningSoftmax& softmax);

  // For columns, but it leaves the tile as it is, and gives a tile of pairs (gemm_block.h) with
  // half the rows. Only where FindPairBlocks allows.
  void (*exponentiate_to_pairs)(const float* tile, int64_t rows, int64_t columns,
                                RunningSoftmax& softmax, float* pairs);

  // With a column for each query: turns scores into probabilities p, and `d` from their gradient
  // into scale * p (d - delta).
  void (*differentiate)(float* scores, float* d, int64_t rows, int64_t columns,
                        const QueryTerms& queries, float scale);
  // The same with a row for each query, and no scale.
  void (*differentiate_rows)(float* scores, float* d, int64_t rows, int64_t columns,
                             const SoftmaxRow* softmax, const float* deltas);

  // Copies rows to a dense matrix that will not be read soon, if it can without reading the target
  // or keeping it in the caches.
  void (*stream)(float* to, const Matrix<float>& from, int64_t rows, int64_t columns);
  void (*end_streams)();  // Before another thread may read them.
};

const ScoreLoops& FindScoreLoops();

}  // namespace flatgrad::kernels
