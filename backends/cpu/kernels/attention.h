// Float32 scaled dot-product attention and its gradient, tile by tile, with no full matrix of
// scores. ops/primitives/attention.h says what the masks mean. Nothing is allocated, and the bits
// do not depend on the number of workers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/workers.h"
#include "graph/shape.h"

namespace flatgrad::kernels {

// How an operand lies in memory: one matrix for each head, with a step for each axis of the heads.
struct HeadSteps {
  Ints heads;
  Steps matrix;
};

// All sizes are positive. Operands may have any steps; results have a column step of 1.
struct AttentionShape {
  Shape heads;  // Those along the last axis are a group, which shares its keys and values.
  int64_t queries;
  int64_t keys;
  int64_t depth;  // Of a query and a key.
  int64_t value_depth;
  float scale;
  bool causal;
  std::optional<float> fill;
  bool zero_if_blind;
  bool rounds;  // The products' operands, to bfloat16, if FindPairBlocks allows.
  HeadSteps q, k, v, bias, seen, y;
  HeadSteps upstream, dq, dk, dv;  // For Backward.
  int64_t past;  // For ForwardFew: so many of the keys lie in past_k, before those of k.
  HeadSteps past_k, past_v;
};

// The softmax of a query's scores s is exp(s - shift) * factor. These are not joined into one
// log-sum-exp, because beside a mask of -3e38 the logarithm would be rounded away.
struct SoftmaxRow {
  float shift;
  float factor;
};

struct AttentionOperands {
  const float* q;
  const float* k;
  const float* v;
  const float* bias;  // Either mask may be null.
  const uint8_t* seen;
  const float* past_k;
  const float* past_v;
};

// Any may be null. Those of q, k and v have a matrix for every head, even if the operand is shared.
struct AttentionGradients {
  float* dq;
  float* dk;
  float* dv;
  float* d_bias;  // Dense [heads..., queries, keys].
};

// The past keys and values followed by the new ones, dense, once for each group. Either may be
// null.
struct AttentionCache {
  float* k;
  float* v;
};

struct ScoreLoops;

// The serial loops that all passes are made of.
struct AttentionLoops {
  const GemmBlocks<float>* blocks;
  const PairBlocks* pairs;  // Null unless the operands are rounded.
  const ScoreLoops* scores;
  CopyLoop copy_floats;
  CopyLoop copy_bytes;
};

class Attention {
 public:
  // Up to here, a vector of queries would be mostly padding.
  static constexpr int64_t kFewQueries = 12;

  explicit Attention(AttentionShape shape);

  // `softmax` is dense [heads..., queries], or null.
  void Forward(const AttentionOperands& operands, float* y, SoftmaxRow* softmax, std::byte* scratch,
               const Workers& workers) const;
  Needs ForwardNeeds() const;

  // `softmax` must be Forward's own: one rounding of a score of 1e7 is a factor of e.
  void Backward(const AttentionOperands& operands, const float* y, const SoftmaxRow* softmax,
                const float* upstream, const AttentionGradients& gradients, std::byte* scratch,
                const Workers& workers) const;
  Needs BackwardNeeds() const;

  // The same pair for at most kFewQueries, and keys and values with a column step of 1. The first
  // reads those once for each group, at the speed of memory, and copies them to `cache` meanwhile.
  void ForwardFew(const AttentionOperands& operands, float* y, SoftmaxRow* softmax,
                  const AttentionCache& cache, std::byte* scratch, const Workers& workers) const;
  Needs ForwardFewNeeds() const;
  void BackwardFew(const AttentionOperands& operands, const float* y, const SoftmaxRow* softmax,
                   const float* upstream, const AttentionGradients& gradients,
                   const Workers& workers) const;
  Needs BackwardFewNeeds() const;

 private:
  AttentionShape shape_;
  AttentionLoops loops_;
};

}  // namespace flatgrad::kernels
