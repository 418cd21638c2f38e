// Weighted sums of a table's rows.
#include "backends/cpu/kernels/blend.h"
#include "backends/cpu/lowering/lowerings.h"
#include "base/memory.h"
#include "ops/primitives/blend.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerBlend(const primitives::Blend& blend, const KernelSpec& spec) {
  const kernels::Blending sizes = blend.SizesOf(spec.input_types());
  const auto run = [sizes, part = blend.part](const KernelCall& call) {
    kernels::Blend(sizes, part, call.input<int64_t>(0), call.inputs[1], call.inputs[2],
                   call.outputs[0], call.workers);
  };
  return {run,
          {.splits = spec.inputs[0].size() >= DivideRoundingUp(kMinSplitElements, sizes.width)}};
}

}  // namespace

void AddBlendLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Blend>({.lower = LowerBlend});
}

}  // namespace flatgrad::cpu
