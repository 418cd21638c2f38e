// The loops of ops/primitives/delta_rule.h, with the widest vectors of this CPU. One thread works
// out each head, with the primitive's ScratchElements as its scratch.
#pragma once

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/delta_rule.h"

namespace flatgrad::kernels {

struct DeltaHeads {
  bool backward;
  bool corrects;
  primitives::DeltaRule::Sizes sizes;
};

// For float32.
void RunDeltaRule(const DeltaHeads& heads, const ops::Buffers& buffers, const Workers& workers);

}  // namespace flatgrad::kernels
