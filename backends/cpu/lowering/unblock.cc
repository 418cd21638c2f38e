// Weights in blocks that no product takes as they are, such as rows gathered from a table.
#include "ops/primitives/unblock.h"
#include "backends/cpu/lowering/lowerings.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerUnblock(const primitives::Unblock& unblock, const KernelSpec& spec) {
  return InRanges(unblock, spec, spec.outputs[0].shape[0], DivideRoundingUp(8192, unblock.length),
                  spec.outputs[0].size() >= kMinSplitElements);
}

}  // namespace

void AddUnblockLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Unblock>({.lower = LowerUnblock});
}

}  // namespace flatgrad::cpu
