// The formulas of element_formulas.inc, as the reference loops apply them.
#include <cmath>

#include "ops/primitives/element_op.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::ops {
namespace {

#define FLATGRAD_FORMULA
#include "ops/primitives/element_formulas.inc"

#define FLATGRAD_CASE(op, formula) \
  case ElementOp::op:              \
    return static_cast<T>(formula);

template <typename T>
T ApplyToIntegers(ElementOp op, int bits, T a, T b, T c) {
  switch (op) {
    FLATGRAD_ORDER_FORMULAS(FLATGRAD_CASE)
    FLATGRAD_INTEGER_FORMULAS(FLATGRAD_CASE)
    default:
      AbortOnBrokenInvariant("a float op met integers", __FILE__, __LINE__);
  }
}

}  // namespace

void RefuseDivisionByZero() {
  Refuse("integer division by zero. Keep zeros out of the divisor, or cast it to a float.");
}

int64_t ApplyToScalars(ElementOp op, DType dtype, int64_t a, int64_t b, int64_t c) {
  if (op >= ElementOp::kDivide && op <= ElementOp::kTruncateMod && b == 0) RefuseDivisionByZero();
  if (dtype != kUInt64) return ApplyToIntegers(op, 8 * SizeOf(dtype), a, b, c);
  return static_cast<int64_t>(ApplyToIntegers<uint64_t>(op, 64, a, b, c));
}

double ApplyToScalars(ElementOp op, DType dtype, double a, double b, double c) {
  using T = double;
  const int bits = 8 * SizeOf(dtype);
  switch (op) {
    FLATGRAD_ORDER_FORMULAS(FLATGRAD_CASE)
    FLATGRAD_FLOAT_FORMULAS(FLATGRAD_CASE)
    default:
      AbortOnBrokenInvariant("an integer op met floats", __FILE__, __LINE__);
  }
}

}  // namespace flatgrad::ops
