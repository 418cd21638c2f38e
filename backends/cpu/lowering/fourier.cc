// Fourier transforms of float32 rows.
#include "backends/cpu/kernels/fourier.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/fourier.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerFourier(const primitives::Fourier& primitive, const KernelSpec& spec) {
  const kernels::Fourier fourier(primitive, spec.inputs[0].shape);
  const auto run = [fourier](const KernelCall& call) {
    fourier.Run(call.input<float>(0), call.output<float>(0), call.workers);
  };
  return {run, {.thread_scratch_bytes = fourier.ScratchBytes(), .splits = true}};
}

}  // namespace

void AddFourierLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Fourier>({.takes = IsFloat32, .lower = LowerFourier});
}

}  // namespace flatgrad::cpu
