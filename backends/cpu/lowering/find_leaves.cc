// Decision trees, whose rows threads share.
#include "backends/cpu/kernels/find_leaves.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/find_leaves.h"

namespace flatgrad::cpu {
namespace {

template <typename P, void (*kLoop)(const P&, const ops::Arrays&, const kernels::Workers&)>
Kernel LowerWalks(const P& primitive, const KernelSpec& spec) {
  const auto run = [primitive, inputs = spec.input_types(),
                    outputs = spec.outputs](const KernelCall& call) {
    kLoop(primitive, {call, inputs, outputs, call.control}, call.workers);
  };
  return {run, {.splits = spec.inputs[0].shape[0] > 1}};
}

}  // namespace

void AddFindLeavesLowerings(Lowerings& lowerings) {
  using primitives::CombineLeaves;
  using primitives::FindLeaves;
  lowerings.Add<FindLeaves>({.lower = LowerWalks<FindLeaves, kernels::FindLeaves>});
  lowerings.Add<CombineLeaves>({.lower = LowerWalks<CombineLeaves, kernels::CombineLeaves>});
}

}  // namespace flatgrad::cpu
