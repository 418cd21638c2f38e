// A product or a convolution of bytes as the CPU runs it. quantize.cc finds its line, and makes it
// round its sums to bytes.
#pragma once

#include <variant>

#include "backends/cpu/kernels/byte_layer.h"
#include "backends/cpu/lowering/byte_elements.h"
#include "ops/primitives/convolution.h"
#include "ops/primitives/element_op.h"

namespace flatgrad::cpu {

// x, the packed weights and x's zero point; with levels the bias, the factors and the shifts; and
// then the other operand of each line that it has taken in.
struct PackedByteLayer {
  // Floats are multiplied by a row or added to one, and bytes go through a step of their own kind.
  using Merged = std::variant<ops::ElementOp, LookUpBytes, CombineBytes>;

  kernels::ByteShape shape;
  TensorType result;
  std::vector<Merged> merged;  // Filled in after equal lines have become one.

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
