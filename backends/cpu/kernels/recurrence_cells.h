// The element-wise part of a recurrent step, for some units of one batch row.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/recurrence.h"

namespace flatgrad::kernels {

using primitives::Variation;

// Pointers are at the first unit. Gates are `hidden` apart, but `units` apart in `sums`.
struct ForwardRow {
  int64_t units;
  int64_t hidden;
  const float* fed;
  const float* sums;  // The products with the recurrent weights.
  const float* bias;
  const float* h_before;
  const float* c_before;
  float* h_after;
  float* c_after;
  float* saved;
  const Variation* variation;
};

struct BackwardRow {
  int64_t units;
  int64_t hidden;
  const float* d_state;  // From outside the layer; may be null.
  const float* sums;
  const float* saved;
  const float* h_before;
  const float* h_after;
  const float* c_before;
  const float* c_after;
  float* dh;  // Of the state after the step; left as the part that bypasses the weights.
  float* dc;
  float* d_fed;
  float* d_recurrent;
  const float* peepholes;  // May be null, as may `bias` above, which holds them there.
  const Variation* variation;
};

// Only Cell::kGru has a second phase, as it needs a second product.
struct CellLoops {
  void (*forward[2])(const ForwardRow& row);
  void (*backward[2])(const BackwardRow& row);
};

// The usual cells save their gates, and those that vary save the gates' inputs.
const CellLoops& FindCellLoops(Cell cell, bool varies);

}  // namespace flatgrad::kernels
