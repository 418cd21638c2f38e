// The recurrence of linear attention, and its partner.
#include "backends/cpu/kernels/delta_rule.h"
#include "backends/cpu/lowering/lowerings.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

using primitives::DeltaRule;
using primitives::DeltaRuleBp;

template <typename Pass>
Kernel LowerPass(const Pass& pass, const KernelSpec& spec) {
  const kernels::DeltaHeads heads = {std::is_same_v<Pass, DeltaRuleBp>, pass.corrects,
                                     DeltaRule::Sizes(spec.input_types())};
  const int64_t scratch = Pass::ScratchElements(heads.sizes) * int64_t{sizeof(float)};
  const int64_t states = spec.inputs[DeltaRule::kState].size();
  return {[heads](const KernelCall& call) { kernels::RunDeltaRule(heads, call, call.workers); },
          {.thread_scratch_bytes = RoundUp(scratch, kAlignmentBytes),
           .splits = states >= DivideRoundingUp(kMinSplitElements, heads.sizes.tokens),
           .outputs = static_cast<int>(spec.outputs.size())}};
}

}  // namespace

void AddDeltaRuleLowerings(Lowerings& lowerings) {
  lowerings.Add<DeltaRule>({.takes = IsFloat32, .lower = LowerPass<DeltaRule>});
  lowerings.Add<DeltaRuleBp>({.takes = IsFloat32, .lower = LowerPass<DeltaRuleBp>});
}

}  // namespace flatgrad::cpu
