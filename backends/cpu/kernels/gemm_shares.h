// Shares a product's result out among threads. This alone depends on their count, and it changes no
// sum.
#pragma once

#include "backends/cpu/kernels/gemm_plan.h"

namespace flatgrad::kernels {

// Each task is one part of each of these cuts.
struct GemmShares {
  Cut batches;
  Cut rows;
  Cut columns;

  int64_t tasks() const { return batches.parts * rows.parts * columns.parts; }
};

// With `whole_parts`, the cuts count the plan's own parts, which then stay whole, and not elements.
GemmShares ShareGemm(const GemmPlan& plan, int threads, bool whole_parts);

}  // namespace flatgrad::kernels
