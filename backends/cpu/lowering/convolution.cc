// Convolutions. Weights are packed by a step of their own where that pays, which for constants runs
// once.
#include "ops/primitives/convolution.h"
#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {
namespace {

using kernels::ConvPass;
using primitives::Convolution;
using primitives::VisitFloat;

struct PackWeights {
  Convolution convolution;  // Without the sizes of the images, so that all plans share the result.
  kernels::ConvMethod method;
  int64_t elements;

  const char* name() const {
    return convolution.pass == ConvPass::kForward ? "pack_conv_forward"
                                                  : "pack_conv_input_gradient";
  }
  Attrs Parameters() const {
    Attrs parameters = convolution.Parameters();
    parameters.Set("method", static_cast<int>(method));
    return parameters;
  }
  ops::Types Infer(ops::TypeSpan inputs) const { return {{inputs[0].dtype, {elements}}}; }
};

Kernel LowerPacking(const PackWeights& packing, const KernelSpec& spec) {
  return VisitFloat(spec.outputs[0].dtype, [&]<typename T>(T) {
    const std::shared_ptr conv =
        kernels::MakeConv<T>(packing.convolution.shape, packing.convolution.pass, packing.method);
    const auto run = [conv](const KernelCall& call) {
      conv->Pack(call.input<T>(0), call.output<T>(0), call.workers);
    };
    return Kernel{run, {.splits = true}};
  });
}

struct PackedConvolution {
  Convolution plain;

  const char* name() const {
    return plain.pass == ConvPass::kForward ? "packed_conv_forward" : "packed_conv_input_gradient";
  }
  Attrs Parameters() const { return plain.Parameters(); }
  double Flops(ops::TypeSpan inputs) const { return plain.Flops(inputs); }
  ops::Types Infer(ops::TypeSpan inputs) const { return plain.Infer(inputs); }
};

template <bool kPacked>
Kernel LowerConvolution(const Convolution& convolution, const KernelSpec& spec) {
  return VisitFloat(spec.outputs[0].dtype, [&]<typename T>(T) {
    const std::shared_ptr conv = kernels::MakeConv<T>(convolution.shape, convolution.pass);
    const auto run = [conv](const KernelCall& call) {
      conv->Run({call.input<T>(0), call.input<T>(1), call.output<T>(0), kPacked, call.scratch,
                 call.workers, call.epilogue});
    };
    return Kernel{run, conv->needs()};
  });
}

Kernel LowerPacked(const PackedConvolution& packed, const KernelSpec& spec) {
  return LowerConvolution<true>(packed.plain, spec);
}

Ids RewriteConvolution(const Convolution& convolution, Ids inputs, ProgramBuilder& builder) {
  const DType dtype = builder.TypeOf(inputs[1]).dtype;
  PackWeights packing = {convolution};
  if (convolution.pass != ConvPass::kWeightGradient) {
    packing.method = kernels::ChooseMethod(convolution.shape, convolution.pass, SizeOf(dtype));
    packing.elements = VisitFloat(dtype, [&]<typename T>(T) {
      const auto conv = kernels::MakeConv<T>(convolution.shape, convolution.pass, packing.method);
      return builder.IsConstant(inputs[1]) || conv->prefers_packed() ? conv->packed_elements() : 0;
    });
  }
  if (packing.elements == 0) return builder.Add(convolution, builder.Dense(inputs));
  packing.convolution.shape.batch = 1;
  for (kernels::WindowAxis& axis : packing.convolution.shape.window.axes)
    axis.input = axis.output = 1;
  inputs[1] = builder.Add(packing, {builder.Dense(inputs[1])})[0];
  return builder.Add(PackedConvolution{convolution}, builder.Dense(inputs));
}

}  // namespace

void AddConvolutionLowerings(Lowerings& lowerings) {
  lowerings.Add<Convolution>({.rewrite = RewriteConvolution, .lower = LowerConvolution<false>});
  lowerings.Add<PackWeights>({.lower = LowerPacking});
  lowerings.Add<PackedConvolution>({.lower = LowerPacked});
}

}  // namespace flatgrad::cpu
