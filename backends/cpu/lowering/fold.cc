// Blocks that are added up into images.
#include "backends/cpu/kernels/fold.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/fold.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerFold(const primitives::Fold& fold, const KernelSpec& spec) {
  const auto run = [fold, type = spec.input_types()[0]](const KernelCall& call) {
    kernels::Fold(fold.window, type, call.inputs[0], call.outputs[0], call.workers);
  };
  return {run, {.splits = spec.inputs[0].shape[0] > 1}};
}

}  // namespace

void AddFoldLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Fold>({.lower = LowerFold});
}

}  // namespace flatgrad::cpu
