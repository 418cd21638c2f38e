// A product or a convolution of bytes as the CPU runs it. quantize.cc finds its line, and makes it
// round its sums to bytes.
#pragma once

#include "backends/cpu/kernels/byte_layer.h"
#include "ops/primitives/convolution.h"

namespace flatgrad::cpu {

// x, the packed weights, x's zero point, and with levels the bias, the factors and the shifts.
struct PackedByteLayer {
  kernels::ByteShape shape;
  TensorType result;

  const char* name() const {
    return shape.conv.window.taps() == 1 ? "packed_byte_matmul" : "packed_byte_conv";
  }
  Attrs Parameters() const {
    Attrs parameters = primitives::Convolution{shape.conv}.Parameters();
    parameters.Set("stacked", shape.stacked);
    if (const auto& levels = shape.levels)
      parameters.Set("levels", Ints{levels->zero, levels->low, levels->high});
    return parameters;
  }
  ops::Types Infer(ops::TypeSpan /*inputs*/) const { return {result}; }
  double Flops(ops::TypeSpan /*inputs*/) const { return shape.conv.flops(); }
};

}  // namespace flatgrad::cpu
