// Decision trees, whose walks threads share.
#include "ops/primitives/find_leaves.h"
#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerFindLeaves(const primitives::FindLeaves& find, const KernelSpec& spec) {
  constexpr int64_t kPartWalks = 1024;  // Tens of microseconds.
  const int64_t walks = spec.outputs[0].size();
  return InRanges(find, spec, walks, kPartWalks, walks > kPartWalks);
}

}  // namespace

void AddFindLeavesLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::FindLeaves>({.lower = LowerFindLeaves});
}

}  // namespace flatgrad::cpu
