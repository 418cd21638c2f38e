// The element-wise work and the reductions that a program is made of, beside its primitives.
#pragma once

#include "graph/dtype.h"

namespace flatgrad::ops {

// Operands share one dtype, which the result has too unless noted. "Floats" are float32 and
// float64: 16-bit floats are only ever cast. Integers wrap. Floats follow IEEE and libm at zeros,
// subnormals, infinities and NaN.
enum class ElementOp : uint8_t {
  // One operand, floats and integers.
  kNeg,
  kAbs,
  kSign,  // -1, 0 or 1; NaN for NaN.
  // One operand, floats.
  kFloor,
  kCeil,
  kRound,  // Ties to even.
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kSigmoid,
  kErf,
  kErfc,
  kGelu,       // x * Phi(x), the exact form.
  kGeluSlope,  // Its derivative, Phi(x) + x * phi(x).
  kSin,
  kCos,
  kTan,
  kAsin,
  kAcos,
  kAtan,
  kSinh,
  kCosh,
  kAsinh,
  kAcosh,
  kAtanh,
  // Two operands, floats and integers. An integer division by zero is refused (refusal.h), and the
  // smallest integer over -1 wraps.
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,             // Integers truncate toward zero.
  kFloorDivide,        // NumPy's floor_divide: the quotient that goes with kFloorMod.
  kFloorMod,           // NumPy's mod: the exact remainder, with the divisor's sign.
  kTruncateMod,        // C's fmod and %.
  kMaximum,            // A NaN wins. Also bool.
  kMinimum,            // A NaN wins. Also bool.
  kPow,                // For integers, a negative power gives 0 unless the base is 1 or -1.
  kSquaredDifference,  // (a - b)^2.
  // Two operands, floats.
  kAtan2,
  kChain,         // a == 0 ? 0 : a * b, for an upstream a and a slope b.
  kChainTanh,     // kChain(a, the slope of tanh at b), accurate in both tails.
  kChainSigmoid,  // The same for the sigmoid.
  // Two operands of any dtype; the result is bool, one byte that is 0 or 1.
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  // Two operands, integers; the first three also bool.
  kAnd,
  kOr,
  kXor,
  kShiftLeft,   // A count that is negative, or the width or more, shifts every bit out.
  kShiftRight,  // Likewise; signed types keep their sign.
  // Three operands.
  kSelect,         // a ? b : c, for a bool a and any dtype, 16-bit floats too.
  kPassIfGreater,  // a > b ? c : 0, for floats and integers.
  kShareOfWinner,  // a < b ? 0 : a == b ? c / 2 : c, for floats.
  kMulAdd,         // a * b + c for floats, rounded once where the device can.
  kMovingAverage,  // a + c * (b - a) for floats, but 0 if that is under 2^-100 in size (2^-900 for
                   // float64), so that a decaying average never becomes a slow subnormal.
};
inline constexpr int kElementOpCount = static_cast<int>(ElementOp::kMovingAverage) + 1;

constexpr bool IsComparison(ElementOp op) {
  return op >= ElementOp::kEqual && op <= ElementOp::kLessEqual;
}

// What each op means, for one element. `dtype` is the operands', to which the result is then cast.
// Comparisons give 0 or 1.
double ApplyToScalars(ElementOp op, DType dtype, double a, double b, double c);
int64_t ApplyToScalars(ElementOp op, DType dtype, int64_t a, int64_t b, int64_t c);

[[noreturn]] void RefuseDivisionByZero();

enum class ReduceOp : uint8_t { kSum, kProduct, kMaximum, kMinimum };  // A NaN wins.

}  // namespace flatgrad::ops
