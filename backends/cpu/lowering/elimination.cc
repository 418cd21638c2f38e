// Determinants and cofactors.
#include "backends/cpu/kernels/elimination.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/elimination.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerEliminate(const primitives::Eliminate& eliminate, const KernelSpec& spec) {
  const TensorType type = spec.input_types()[0];
  const auto run = [eliminate, type](const KernelCall& call) {
    kernels::Eliminate(type, eliminate.cofactors, call.inputs[0], call.outputs[0], call.workers);
  };
  return {
      run,
      {.thread_scratch_bytes = kernels::EliminateScratchBytes(type), .splits = type.shape[0] > 1}};
}

}  // namespace

void AddEliminationLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Eliminate>({.lower = LowerEliminate});
}

}  // namespace flatgrad::cpu
