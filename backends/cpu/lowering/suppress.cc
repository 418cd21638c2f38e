// Non-maximum suppression.
#include "backends/cpu/kernels/suppress.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/suppress.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerSuppress(const primitives::Suppress& suppress, const KernelSpec& spec) {
  const kernels::Suppression suppression = {spec.input_types()[1], suppress.most};
  const auto run = [suppression, has_least = spec.inputs.size() > 3](const KernelCall& call) {
    suppression.Run(call.inputs[0], call.inputs[1], call.inputs[2],
                    has_least ? call.inputs[3] : nullptr, call.output<int64_t>(0), call.workers);
  };
  return {run,
          {.thread_scratch_bytes = suppression.ScratchBytes(),
           .splits = spec.outputs[0].size() > suppress.most}};
}

}  // namespace

void AddSuppressLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Suppress>({.lower = LowerSuppress});
}

}  // namespace flatgrad::cpu
