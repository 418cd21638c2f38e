// Layer and RMS normalisation of float32.
#include "backends/cpu/kernels/row_norm.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/row_norm.h"

namespace flatgrad::cpu {
namespace {

using kernels::RowMoments;

kernels::RowNorm RowsOf(const primitives::RowNorm& norm, const KernelSpec& spec) {
  return {spec.inputs[0].size() / norm.columns, norm.columns, norm.centred,
          static_cast<float>(norm.epsilon)};
}

Kernel LowerRowNorm(const primitives::RowNorm& primitive, const KernelSpec& spec) {
  const kernels::RowNorm norm = RowsOf(primitive, spec);
  const auto run = [norm, affine = spec.inputs.size() > 1](const KernelCall& call) {
    kernels::NormalizeRows(norm,
                           {.x = call.input<float>(0),
                            .scale = affine ? call.input<float>(1) : nullptr,
                            .bias = affine ? call.input<float>(2) : nullptr,
                            .y = call.output<float>(0),
                            .moments = call.output<RowMoments>(1),
                            .epilogue = call.epilogue},
                           call.workers);
  };
  const bool hands_over = spec.wanted[0] && spec.outputs[0].shape.back() == norm.columns;
  return {run,
          {.epilogue_parts = hands_over ? kernels::RowNormEpilogueParts(norm) : 0,
           .splits = norm.rows > 1}};
}

Kernel LowerRowNormBp(const primitives::RowNormBp& primitive, const KernelSpec& spec) {
  const kernels::RowNorm norm = RowsOf(primitive.forward, spec);
  const bool affine = spec.inputs.size() > 3;
  const auto run = [norm, affine](const KernelCall& call) {
    kernels::NormalizeRowsBp(norm,
                             {.x = call.input<float>(0),
                              .scale = affine ? call.input<float>(3) : nullptr,
                              .moments = call.input<RowMoments>(1),
                              .upstream = call.input<float>(2),
                              .dx = call.output<float>(0),
                              .dscale = affine ? call.output<float>(1) : nullptr,
                              .dbias = affine ? call.output<float>(2) : nullptr},
                             call.scratch, call.workers);
  };
  const bool sums = affine && (spec.wanted[1] || spec.wanted[2]);
  return {run,
          {.scratch_bytes = sums ? kernels::RowNormBpScratchBytes(norm) : 0,
           .thread_scratch_bytes = sums ? kernels::RowNormBpThreadScratchBytes(norm) : 0,
           .splits = norm.rows > 1}};
}

}  // namespace

void AddRowNormLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::RowNorm>({.takes = IsFloat32, .lower = LowerRowNorm});
  lowerings.Add<primitives::RowNormBp>({.takes = IsFloat32, .lower = LowerRowNormBp});
}

}  // namespace flatgrad::cpu
