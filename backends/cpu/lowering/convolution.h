// Convolutions as the CPU does them, for the lowerings that make or join them.
#pragma once

#include <optional>

#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/convolution.h"

namespace flatgrad::cpu {

// A pass, and the way in which it is done.
struct ChosenConvolution {
  primitives::Convolution convolution;
  kernels::ConvMethod method;
  DType storage;        // Of the second operand. Packed float32 may be held in 16 bits.
  bool packed = false;  // Whether that operand has been.

  Attrs Parameters() const {
    Attrs parameters = convolution.Parameters();
    if (packed) parameters.Set("packed", true);
    parameters.Set("method", static_cast<int>(method));
    parameters.Set("storage", static_cast<int>(storage));
    return parameters;
  }
  template <typename T>
  std::shared_ptr<const kernels::Conv<T>> Make() const {
    return kernels::MakeConv<T>(convolution.shape, convolution.pass, method);
  }
};

struct CpuConvolution : ChosenConvolution {
  const char* name() const {
    if (!packed) return convolution.name();
    return convolution.pass == kernels::ConvPass::kForward ? "packed_conv_forward"
                                                           : "packed_conv_input_gradient";
  }
  double Flops(ops::TypeSpan inputs) const { return convolution.Flops(inputs); }
  ops::Types Infer(ops::TypeSpan inputs) const { return convolution.Infer(inputs); }
};

// A product with one matrix is a pass of a pointwise convolution, which can skip the zeros that a
// ReLU leaves, and streams thin layers. Gives the product in that form, if it is likely to gain.
std::optional<Id> AsPointwiseConvolution(Id a, Id b, ProgramBuilder& builder);

// Where `images` are others within a border of the number that the window pads with, gives those,
// and makes the border the window's padding. Keras pads so before each strided convolution.
Id WithoutBorder(Id images, std::optional<double> padding, primitives::Window& window,
                 const ProgramBuilder& builder);

}  // namespace flatgrad::cpu
