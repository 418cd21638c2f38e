// The largest pixels in rectangles.
#include "backends/cpu/kernels/patch_winners.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/patch_winners.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerWinners(const primitives::PatchWinners& image, const KernelSpec& spec) {
  const auto run = [image, inputs = spec.input_types()](const KernelCall& call) {
    kernels::PatchWinners(image, inputs[0], call.inputs[0], call.input<int64_t>(1),
                          inputs[1].shape[0], call.output<int64_t>(0), call.workers);
  };
  return {run, {.splits = true}};
}

}  // namespace

void AddPatchWinnersLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::PatchWinners>({.lower = LowerWinners});
}

}  // namespace flatgrad::cpu
