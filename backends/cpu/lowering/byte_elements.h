// The CPU's own steps from bytes to bytes, which quantize.cc puts in the place of work on floats.
// Their operands are dense.
#pragma once

#include "backends/cpu/kernels/byte_elements.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::cpu {

// x, and a table with the result for each of its 256 patterns of bits.
struct LookUpBytes {
  const char* name() const { return "look_up_bytes"; }
  ops::Types Infer(ops::TypeSpan inputs) const { return {{inputs[1].dtype, inputs[0].shape}}; }
};

// a, seen as [count, rows, columns], and b [count, columns].
struct CombineBytes {
  kernels::BytePair pair;
  DType dtype;

  const char* name() const { return pair.multiplies ? "multiply_bytes" : "add_bytes"; }
  Attrs Parameters() const {
    return {{"factors", std::vector<double>{pair.a.factor, pair.b.factor}},
            {"levels", Ints{pair.levels.zero, pair.levels.low, pair.levels.high}},
            {"zeros", Ints{pair.a.zero, pair.b.zero}}};
  }
  ops::Types Infer(ops::TypeSpan inputs) const { return {{dtype, inputs[0].shape}}; }
};

}  // namespace flatgrad::cpu
