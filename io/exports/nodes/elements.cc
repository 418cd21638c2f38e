#include "io/exports/nodes/elements.h"

#include <cmath>
#include <numbers>

namespace flatgrad::exporting {
namespace {

using ops::ElementOp;
using std::numbers::pi;

Value Abs(Value x) { return Op("Abs", {x}); }
Value Exp(Value x) { return Op("Exp", {x}); }
Value Log(Value x) { return Op("Log", {x}); }
Value Sqrt(Value x) { return Op("Sqrt", {x}); }
Value WithSignOf(Value x, Value size) { return Where(x < 0, -size, size); }
Value Chain(Value upstream, Value slope) { return Where(Equal(upstream, 0), 0, upstream * slope); }

// Both divide out the error of rounding u, as Kahan does.
Value Log1p(Value x) {
  const Value u = 1 + x;
  return Where(Or(Equal(u, 1), Equal(u, HUGE_VAL)), x, Log(u) * (x / (u - 1)));
}

Value Expm1(Value x) {
  const Value u = Exp(x);
  return Where(Equal(u, 1), x, Where(Abs(x) < 1, (u - 1) * (x / Log(u)), u - 1));
}

// ONNX Runtime has the functions from here on for float32 alone, so float64 gets formulas.

// One step of Newton's method from the float32 result triples its digits.
Value Atan(Value x) {
  if (x.dtype() == kFloat32) return Op("Atan", {x});
  const Value y = Cast(Atan(Cast(x, kFloat32)), kFloat64);
  const Value sin = Op("Sin", {y});
  const Value cos = Op("Cos", {y});
  return Where(Abs(x) < 1e100, y + (x * cos - sin) / (cos + x * sin), Op("Sign", {x}) * (pi / 2));
}

Value IsNegative(Value x) { return Or(x < 0, 1 / x < 0); }  // As -0 is.

Value Atan2(Value y, Value x) {
  const Value up = Abs(y);
  const Value across = Abs(x);
  const Value acute =
      Where(Equal(up, across), Where(Equal(up, 0), 0, Like(x, pi / 4)), Atan(up / across));
  return Where(IsNegative(y), -1, Like(x, 1)) * Where(IsNegative(x), pi - acute, acute);
}

// Of x >= 0.1, by the trapezoid rule on its integral, whose error is exp(-(pi / step)^2).
Value ErfcOfLarge(Value x) {
  constexpr double kStep = 0.5;
  x = Op("Min", {x, 30});
  const Value square = x * x;
  Value sum = 0.5 / square;
  for (int n = 1; n <= 13; ++n) {
    const double at = n * kStep;
    sum = sum + std::exp(-at * at) / (square + at * at);
  }
  const Value pole = Where(x < pi / kStep, 2 / Expm1(x * (2 * pi / kStep)), 0);
  return 2 * kStep / pi * x * Exp(-square) * sum - pole;
}

Value Erf(Value x) {
  if (x.dtype() == kFloat32) return Op("Erf", {x});
  Value series = Like(x, 0);
  for (int n = 6; n >= 0; --n) series = 1 / ((2 * n + 1) * std::tgamma(n + 1)) - series * (x * x);
  return Where(0.1 <= Abs(x), WithSignOf(x, 1 - ErfcOfLarge(Abs(x))),
               2 * std::numbers::inv_sqrtpi * x * series);
}

// 1 - erf has no digits left in the tail.
Value Erfc(Value x) { return Where(1 < x, ErfcOfLarge(x), 1 - Erf(x)); }

Value NormalCdf(Value x) { return 0.5 * Erfc(x * (-1 / std::numbers::sqrt2)); }

Value Cosh(Value x) {
  const Value root = Exp(0.5 * Abs(x));
  return x.dtype() == kFloat32 ? Op("Cosh", {x}) : 0.5 * root * root + 0.5 / (root * root);
}

Value InFloat64(ElementOp op, Value x) {
  using enum ElementOp;
  constexpr double kHuge = 1e100;  // Its square is finite, and 1 is nothing beside it.
  const Value size = Abs(x);
  const Value far = Log(size) + std::numbers::ln2;
  const Value cosine = Sqrt((1 - x) * (1 + x));
  // clang-format off
  switch (op) {
    case kTan: return Op("Sin", {x}) / Op("Cos", {x});
    case kAsin: return Atan2(x, cosine);
    case kAcos: return Atan2(cosine, x);
    case kSinh: return Op("Tanh", {x}) * Cosh(x);
    case kAsinh: return WithSignOf(x, Where(size < kHuge, Log1p(size + x * x / (1 + Sqrt(1 + x * x))), far));
    case kAcosh: return Where(x < kHuge, Log1p(x - 1 + Sqrt(x - 1) * Sqrt(x + 1)), far);
    default: return WithSignOf(x, 0.5 * Log1p(2 * size / (1 - size)));
  }
  // clang-format on
}

// The smallest integer over -1 would end ONNX Runtime's process.
Value Divide(Value a, Value b) {
  const Tensor& stored = b.builder->slots[b.id].stored;
  if (IsFloat(a.dtype()) || IsUnsigned(a.dtype()) ||
      (stored && stored.size() == 1 && stored.IntAt(0) != -1))
    return a / b;
  return Where(Equal(b, -1), -a, a / Where(Equal(b, -1), 1, b));
}

// With the sign of a. ONNX Runtime's fmod of integers goes through floats.
Value Remainder(Value a, Value b) {
  return IsFloat(a.dtype()) ? Op("Mod", {a, b}, {{"fmod", 1}}) : a - Divide(a, b) * b;
}

// Whether rounding a / b down differs from rounding it toward zero.
Value RoundsDown(Value a, Value b) {
  const Value remainder = Remainder(a, b);
  return And(Not(Equal(remainder, 0)), Op("Xor", {remainder < 0, b < 0}));
}

Value FloorDivide(Value a, Value b) {
  const Value lower = Cast(RoundsDown(a, b), a.dtype());
  if (!IsFloat(a.dtype())) return Divide(a, b) - lower;
  return Where(Equal(b, 0), a / b, Op("Round", {(a - Remainder(a, b)) / b}) - lower);
}

// By squaring, since ONNX Runtime's goes through floats.
Value IntegerPower(Value base, Value exponent) {
  Value result = Like(base, 1);
  Value square = base;
  Value left = Cast(exponent, kUInt64);
  for (int bit = 0; bit < 8 * SizeOf(base.dtype());
       ++bit, left = left / 2, square = square * square) {
    result = Where(Equal(Op("Mod", {left, 2}), 1), result * square, result);
  }
  return Where(And(exponent < 0, Not(Equal(Abs(base), 1))), 0, result);
}

// ONNX shifts only unsigned integers.
Value Shift(Value x, Value count, bool left) {
  const Value within = And(0 <= count, count < 8 * SizeOf(x.dtype()));
  const Value flips = And(x < 0, Like(within, left ? 0 : 1));
  const Value bits = Cast(Where(flips, -1 - x, x), kUInt64);
  const Value moved = Op("BitShift", {bits, Cast(Where(within, count, 0), kUInt64)},
                         {{"direction", left ? "LEFT" : "RIGHT"}});
  const Value y = Where(within, Cast(moved, x.dtype()), 0);
  return Where(flips, -1 - y, y);
}

}  // namespace

Value WriteElement(ElementOp op, ValueSpan operands) {
  using enum ElementOp;
  const Value a = operands[0];
  const Value b = operands[operands.size() > 1 ? 1 : 0];
  const Value c = operands.back();
  const bool is_bool = c.dtype() == kBool;
  const auto narrow = [&](const char* name) {
    return a.dtype() == kFloat32 ? Op(name, {a}) : InFloat64(op, a);
  };
  const auto squared = [](Value x) { return x * x; };
  // clang-format off
  switch (op) {
    case kNeg: return -a;
    case kAbs: return Abs(a);
    case kSign: return IsFloat(a.dtype()) ? Where(IsNan(a), a, Op("Sign", {a})) : Op("Sign", {a});
    case kFloor: return Op("Floor", {a});
    case kCeil: return Op("Ceil", {a});
    case kRound: return Op("Round", {a});
    case kSqrt: return Sqrt(a);
    case kExp: return Exp(a);
    case kExpm1: return Expm1(a);
    case kLog: return Log(a);
    case kLog1p: return Log1p(a);
    case kTanh: return Op("Tanh", {a});
    case kSigmoid: return Op("Sigmoid", {a});
    case kErf: return Erf(a);
    case kErfc: return Erfc(a);
    case kGelu: return a * NormalCdf(a);
    case kGeluSlope: return NormalCdf(a) + Chain(Exp(-0.5 * a * a) / std::sqrt(2 * pi), a);
    case kSin: return Op("Sin", {a});
    case kCos: return Op("Cos", {a});
    case kTan: return narrow("Tan");
    case kAsin: return narrow("Asin");
    case kAcos: return narrow("Acos");
    case kAtan: return Atan(a);
    case kSinh: return narrow("Sinh");
    case kCosh: return Cosh(a);
    case kAsinh: return narrow("Asinh");
    case kAcosh: return narrow("Acosh");
    case kAtanh: return narrow("Atanh");
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return a * b;
    case kDivide: return Divide(a, b);
    case kFloorDivide: return FloorDivide(a, b);
    case kFloorMod: return Where(RoundsDown(a, b), Remainder(a, b) + b, Remainder(a, b));
    case kTruncateMod: return Remainder(a, b);
    case kMaximum: return Op(is_bool ? "Or" : "Max", {a, b});
    case kMinimum: return Op(is_bool ? "And" : "Min", {a, b});
    case kPow: return IsFloat(a.dtype()) ? Op("Pow", {a, b}) : IntegerPower(a, b);
    case kSquaredDifference: return squared(a - b);
    case kAtan2: return Atan2(a, b);
    case kChain: return Chain(a, b);
    case kChainTanh: return Chain(a, 1 / squared(Cosh(b)));
    case kChainSigmoid: return Chain(a, 0.25 / squared(Cosh(0.5 * b)));
    case kEqual: return Equal(a, b);
    case kNotEqual: return Not(Equal(a, b));
    case kLess: return a < b;
    case kLessEqual: return a <= b;
    case kAnd: return Op(is_bool ? "And" : "BitwiseAnd", {a, b});
    case kOr: return Op(is_bool ? "Or" : "BitwiseOr", {a, b});
    case kXor: return Op(is_bool ? "Xor" : "BitwiseXor", {a, b});
    case kShiftLeft: case kShiftRight: return Shift(a, b, op == kShiftLeft);
    case kSelect: return Where(a, b, c);
    case kPassIfGreater: return Where(b < a, c, 0);
    case kShareOfWinner: return Where(a < b, 0, Where(Equal(a, b), 0.5 * c, c));
    case kMulAdd: return a * b + c;
    case kMovingAverage: break;
  }
  // clang-format on
  return a + c * (b - a);
}

Value WriteCast(Value x, DType dtype) {
  if (!IsFloat(x.dtype()) || !IsInteger(dtype)) return Cast(x, dtype);
  if (IsHalf(x.dtype())) x = Cast(x, kFloat32);
  const Tensor most = Tensor::Scalar(dtype, HUGE_VAL);
  const Value is_over = most.DoubleAt(0) <= x;
  const Value fits =
      Op("Max", {Where(Or(is_over, IsNan(x)), 0, x), Tensor::Scalar(dtype, -HUGE_VAL).DoubleAt(0)});
  return Where(is_over, x.builder->Constant(most), Cast(fits, dtype));
}

Value SortKeys(Value x) {
  if (IsFloat(x.dtype())) return Where(IsNan(x), HUGE_VAL, x);
  return x.dtype() == kUInt64 ? Cast(x, kInt64) + -0x1p63 : x;
}

Value WriteReduction(ops::ReduceOp op, Value x, IntSpan axes) {
  if (axes.empty()) return x;
  if (op == ops::ReduceOp::kSum) return Sum(x, axes);
  if (op == ops::ReduceOp::kProduct) return Reduce("ReduceProd", x, axes);
  const char* name = op == ops::ReduceOp::kMaximum ? "ReduceMax" : "ReduceMin";
  if (x.dtype() == kUInt64) return Cast(Reduce(name, SortKeys(x), axes) + -0x1p63, kUInt64);
  // ONNX Runtime may pass over a NaN.
  const Value extreme = Reduce(name, x, axes);
  return IsFloat(x.dtype()) ? extreme + Sum(Where(IsNan(x), x, 0), axes) : extreme;
}

Value FindExtreme(Value x, int64_t axis, bool largest, bool last) {
  const Attrs attrs = {{"axis", axis}, {"select_last_index", last ? 1 : 0}};
  const char* name = largest ? "ArgMax" : "ArgMin";
  if (!IsFloat(x.dtype())) return Op(name, {SortKeys(x)}, attrs);
  const Value nans = Cast(IsNan(x), kInt32);
  return Where(0 < Sum(nans, {axis}), Op("ArgMax", {nans}, attrs), Op(name, {x}, attrs));
}

}  // namespace flatgrad::exporting
