// Functions of each element that take a series or a continued fraction, and so cannot be fused.
#pragma once

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// Outside its domain, a function is NaN.
enum class SpecialFunction : uint8_t {
  kLogGamma,    // x
  kPolygamma,   // n, x
  kZeta,        // x, q
  kLowerGamma,  // a, x
  kUpperGamma,  // a, x
  kBeta,        // a, b, x
  // A parameter, and a whole number that decides the draw.
  kGammaDraw,
  kPoissonDraw,
};

// Operands of one type, float32 or float64 -> the function, or one of its derivatives. It is worked
// out in float64.
struct Special {
  // Of a derivative, in all operands together.
  static constexpr int kMaxOrder = 4;

  SpecialFunction function;
  Ints orders;  // How often it is differentiated by each operand. For kZeta to kBeta.

  const char* name() const { return "special"; }
  Attrs Parameters() const {
    return {{"function", static_cast<int>(function)}, {"orders", orders}};
  }
  double Flops(TypeSpan inputs) const { return 1024 * static_cast<double>(inputs[0].size()); }
  Types Infer(TypeSpan inputs) const { return {inputs[0]}; }

  void Reference(const Arrays& arrays) const { Fill(arrays, 0, arrays.output_types[0].size()); }
  void Fill(const Arrays& arrays, int64_t begin, int64_t end) const;
};

}  // namespace flatgrad::primitives
