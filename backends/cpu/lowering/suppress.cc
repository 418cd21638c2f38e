// Non-maximum suppression, with a thread for each class.
#include "ops/primitives/suppress.h"
#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerSuppress(const primitives::Suppress& suppress, const KernelSpec& spec) {
  return InRanges(suppress, spec, spec.outputs[0].size() / suppress.most, 1,
                  spec.inputs[1].size() >= kMinSplitElements / 8);
}

}  // namespace

void AddSuppressLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Suppress>({.lower = LowerSuppress});
}

}  // namespace flatgrad::cpu
