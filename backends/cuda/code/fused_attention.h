// Attention in bfloat16 that stores no scores (kernels/attention.cu).
#pragma once

#include "backends/cuda/code/emission.h"
#include "backends/cuda/code/rewriter.h"
#include "ops/primitives/attention.h"

namespace flatgrad::cuda {

// One of its kernels. The results are float32, and the masks come last.
struct FusedAttention {
  enum Pass : uint8_t {
    kForward,  // q, k, v -> y, and [heads..., queries, 2] for the others.
    kQueries,  // q, k, v, upstream, that, and each query's sum of upstream * y -> the gradient of
               // q.
    kKeys,     // The same -> those of k and v.
  };
  Pass pass;
  primitives::Attention rules;

  const char* name() const;
  Attrs Parameters() const { return rules.Parameters(); }
  double Flops(ops::TypeSpan inputs) const;
  ops::Types Infer(ops::TypeSpan inputs) const;
};

// Whether the kernels take an Attention's operands, and the precision allows them.
bool CanFuseAttention(const Ids& inputs, const Rewriter& rewriter);

// q, k, v or the upstream, as the kernels take it.
Id AsHeadRows(Id x, const Rewriter& rewriter);

void LowerFusedAttention(const FusedAttention& fused, Emission& emission);

}  // namespace flatgrad::cuda
