// The loops of ops/primitives/find_leaves.h. Nothing is allocated.
#pragma once

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/find_leaves.h"

namespace flatgrad::kernels {

void FindLeaves(const primitives::FindLeaves& find, const ops::Arrays& arrays,
                const Workers& workers);
void CombineLeaves(const primitives::CombineLeaves& combine, const ops::Arrays& arrays,
                   const Workers& workers);

}  // namespace flatgrad::kernels
