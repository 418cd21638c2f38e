// Float32 scaled dot-product attention and its gradient, tile by tile, with no full matrix of
// scores. Nothing is allocated, and the bits do not depend on the number of workers.
//
// What `causal` or a bool mask hides from a query never reaches it, even if that is not finite.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/workers.h"
#include "graph/shape.h"

namespace flatgrad::kernels {

// How an operand lies in memory: one matrix for each head, with a step for each axis of the heads.
struct HeadSteps {
  Ints heads;
  Steps matrix;
};

enum class MaskKind : uint8_t { kNone, kAdditive, kBool };

// All sizes are positive. Operands may have any steps; results have a column step of 1.
struct AttentionShape {
  Shape heads;
  int64_t queries;
  int64_t keys;
  int64_t depth;  // Of a query and a key.
  int64_t value_depth;
  float scale;
  bool causal;  // Query i sees keys 0 to i.
  MaskKind mask_kind;
  HeadSteps q, k, v, mask, y;
  HeadSteps upstream, dq, dk, dv;  // For the backward pass.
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
  const std::byte* mask;
};

// Any may be null. Those of q, k and v have a matrix for every head, even if the operand is shared.
struct AttentionGradients {
  float* dq;  // KeyParts() partial sums, one after the other.
  float* dk;
  float* dv;
  float* d_mask;  // Dense [heads..., queries, keys].
};

struct ScoreLoops;

class Attention {
 public:
  explicit Attention(AttentionShape shape);

  // Into how many parts the backward pass cuts the keys, to have work for threads with few heads.
  static int64_t KeyParts(int64_t head_count, int64_t queries, int64_t keys);

  int64_t thread_scratch_bytes(bool backward) const;

  // `softmax` is dense [heads..., queries], or null.
  void Forward(const AttentionOperands& operands, float* y, SoftmaxRow* softmax,
               const Workers& workers) const;
  void Backward(const AttentionOperands& operands, const float* y, const SoftmaxRow* softmax,
                const float* upstream, const AttentionGradients& gradients,
                const Workers& workers) const;

 private:
  AttentionShape shape_;
  const GemmBlocks<float>* blocks_;
  const ScoreLoops* loops_;
};

}  // namespace flatgrad::kernels
