// Rounding to 8 bits, as element-wise work that fuses with its neighbours.
#include "ops/primitives/quantize.h"

#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

Ids Rewrite(const primitives::Quantize& /*quantize*/, Ids inputs, const Rewriter& rewriter) {
  using enum ops::ElementOp;
  runtime::ProgramBuilder& builder = rewriter.builder;
  const Id steps = builder.Element(
      kRound, {rewriter.Element(kDivide, inputs[0], builder.Reshape(inputs[1], {}))});
  const Id zero = rewriter.Cast(builder.Reshape(inputs[2], {}), kFloat32);
  return {rewriter.Cast(rewriter.Element(kAdd, steps, zero), builder.TypeOf(inputs[2]).dtype)};
}

}  // namespace

void AddQuantizeLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Quantize>({.rewrite = Rewrite});
}

}  // namespace flatgrad::cuda
