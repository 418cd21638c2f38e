// Cuts a region whose code would be too long to compile quickly, or to stay in registers.
#pragma once

#include "backends/cuda/code/region.h"

namespace flatgrad::cuda {

// Parts in their order. A value that passes between them is stored. Where the terms repeat, as in a
// chain of equal layers, so do the parts, which then share their code.
std::vector<Region> CutLong(Region region, StepList& list);

}  // namespace flatgrad::cuda
