// Layers of 8-bit integers, as those of the int32 numbers that are left without their zero points.
#include "ops/primitives/byte_layers.h"

#include "backends/cuda/code/windows.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

// The second factor has a zero point for each place along `axis`.
Ids Centred(const Ids& inputs, size_t axis, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  Ids factors;
  for (size_t which = 0; which < 2; ++which) {
    Shape shape(builder.TypeOf(inputs[which]).shape.size(), 1);
    if (which == 1) shape[axis] = builder.TypeOf(inputs[3]).size();
    factors.push_back(
        rewriter.Element(ops::ElementOp::kSubtract, rewriter.Cast(inputs[which], kInt32),
                         rewriter.Cast(builder.Reshape(inputs[2 + which], shape), kInt32)));
  }
  return factors;
}

Ids RewriteProduct(const primitives::ByteProduct& /*product*/, Ids inputs,
                   const Rewriter& rewriter) {
  const size_t last = rewriter.builder.TypeOf(inputs[1]).shape.size() - 1;
  return rewriter.builder.Apply(ops::Primitive::Of(primitives::Product()),
                                Centred(inputs, last, rewriter));
}

bool Takes(const primitives::ByteConvolution& convolution, DType /*dtype*/) {
  return IsNarrow(convolution.shape.window);
}

Ids RewriteConvolution(const primitives::ByteConvolution& convolution, Ids inputs,
                       const Rewriter& rewriter) {
  return rewriter.builder.Apply(ops::Primitive::Of(convolution.plain()),
                                Centred(inputs, 0, rewriter));
}

}  // namespace

void AddByteLayersLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::ByteProduct>({.rewrite = RewriteProduct});
  lowerings.Add<primitives::ByteConvolution>({Takes, RewriteConvolution});
}

}  // namespace flatgrad::cuda
