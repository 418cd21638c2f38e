// Sampling flat float32 images.
#include "backends/cpu/kernels/bilinear.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/bilinear.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerBilinear(const primitives::Bilinear& /*bilinear*/, const KernelSpec& spec) {
  const auto run = [shape = spec.inputs[0].shape,
                    count = spec.inputs[1].shape[1]](const KernelCall& call) {
    kernels::Bilinear(shape, call.input<float>(0), count, call.input<float>(1),
                      call.input<float>(2), call.output<float>(0), call.workers);
  };
  return {run, {.splits = true}};
}

}  // namespace

void AddBilinearLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Bilinear>({.takes = IsFloat32, .lower = LowerBilinear});
}

}  // namespace flatgrad::cpu
