// Chooses how a region is cut into tiles and parts, from its shapes alone. Internal.
#pragma once

#include <vector>

#include "backends/cpu/plans/region.h"

namespace flatgrad::cpu {

// Completes a region that has its ops and registers. `strides` holds each port's on every axis.
// `epilogue_parts` is 0 unless a kernel decides the blocks.
void ChooseTiling(Region& region, std::vector<Ints> strides, int64_t epilogue_parts);

}  // namespace flatgrad::cpu
