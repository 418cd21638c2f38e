// What each op of element_op.h means, for one element.
#include <cmath>
#include <numbers>

#include "ops/primitives/element_op.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::ops {
namespace {

using primitives::Chain;

double NormalCdf(double x) { return 0.5 * std::erfc(-x / std::numbers::sqrt2); }
double NormalDensity(double x) {
  return std::exp(-0.5 * x * x) * std::numbers::inv_sqrtpi / std::numbers::sqrt2;
}

double FloorMod(double a, double b) {
  const double remainder = std::fmod(a, b);
  if (remainder == 0) return std::copysign(0.0, b);
  return (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

double FloorDivide(double a, double b) {
  if (b == 0) return a / b;
  const double remainder = std::fmod(a, b);
  const double truncated = std::nearbyint((a - remainder) / b);
  return remainder != 0 && (remainder < 0) != (b < 0) ? truncated - 1 : truncated;
}

double MovingAverage(double average, double x, double rate, DType dtype) {
  const double moved = average + rate * (x - average);
  return std::fabs(moved) < (dtype == kFloat32 ? 0x1p-100 : 0x1p-900) ? 0 : moved;
}

// Holds every integer dtype, and the sum and quotient of any two.
__extension__ using Exact = __int128;

Exact Quotient(Exact a, Exact b, bool floored) {
  if (b == 0) RefuseDivisionByZero();
  return a / b - (floored && a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

uint64_t Power(Exact base, Exact exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  for (auto square = static_cast<uint64_t>(base), left = static_cast<uint64_t>(exponent); left != 0;
       left >>= 1, square *= square) {
    if ((left & 1) != 0) result *= square;
  }
  return result;
}

// Right in its low 64 bits.
Exact ApplyToIntegers(ElementOp op, int bits, Exact a, Exact b, Exact c) {
  using enum ElementOp;
  const auto times = [](uint64_t x, uint64_t y) { return x * y; };
  const bool shifts_all = b < 0 || b >= bits;
  // clang-format off
  switch (op) {
    case kNeg: return -a;
    case kAbs: return a < 0 ? -a : a;
    case kSign: return a < 0 ? -1 : a > 0 ? 1 : 0;
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return times(a, b);
    case kDivide: case kFloorDivide: return Quotient(a, b, op == kFloorDivide);
    case kTruncateMod: case kFloorMod: return a - b * Quotient(a, b, op == kFloorMod);
    case kMaximum: return a > b ? a : b;
    case kMinimum: return a < b ? a : b;
    case kPow: return Power(a, b);
    case kSquaredDifference: return times(a - b, a - b);
    case kEqual: return a == b ? 1 : 0;
    case kNotEqual: return a != b ? 1 : 0;
    case kLess: return a < b ? 1 : 0;
    case kLessEqual: return a <= b ? 1 : 0;
    case kAnd: return a & b;
    case kOr: return a | b;
    case kXor: return a ^ b;
    case kShiftLeft: return shifts_all ? 0 : static_cast<uint64_t>(a) << b;
    case kShiftRight: return a >> (shifts_all ? 64 : b);
    case kSelect: return a != 0 ? b : c;
    case kPassIfGreater: return a > b ? c : 0;
    default: AbortOnBrokenInvariant("a float op met integers", __FILE__, __LINE__);
  }
  // clang-format on
}

}  // namespace

void RefuseDivisionByZero() {
  Refuse("integer division by zero. Keep zeros out of the divisor, or cast it to a float.");
}

int64_t ApplyToScalars(ElementOp op, DType dtype, int64_t a, int64_t b, int64_t c) {
  const auto exact = [&](int64_t x) {
    return dtype == kUInt64 ? Exact{static_cast<uint64_t>(x)} : x;
  };
  return static_cast<int64_t>(ApplyToIntegers(op, 8 * SizeOf(dtype), exact(a), exact(b), exact(c)));
}

double ApplyToScalars(ElementOp op, DType dtype, double a, double b, double c) {
  using enum ElementOp;
  // clang-format off
  switch (op) {
    case kNeg: return -a;
    case kAbs: return std::fabs(a);
    case kSign: return a > 0 ? 1 : a < 0 ? -1 : a;
    case kFloor: return std::floor(a);
    case kCeil: return std::ceil(a);
    case kRound: return std::nearbyint(a);
    case kSqrt: return std::sqrt(a);
    case kExp: return std::exp(a);
    case kExpm1: return std::expm1(a);
    case kLog: return std::log(a);
    case kLog1p: return std::log1p(a);
    case kTanh: return std::tanh(a);
    case kSigmoid: return 1 / (1 + std::exp(-a));
    case kErf: return std::erf(a);
    case kErfc: return std::erfc(a);
    case kGelu: return a * NormalCdf(a);
    case kGeluSlope: return NormalCdf(a) + Chain(NormalDensity(a), a);
    case kSin: return std::sin(a);
    case kCos: return std::cos(a);
    case kTan: return std::tan(a);
    case kAsin: return std::asin(a);
    case kAcos: return std::acos(a);
    case kAtan: return std::atan(a);
    case kSinh: return std::sinh(a);
    case kCosh: return std::cosh(a);
    case kAsinh: return std::asinh(a);
    case kAcosh: return std::acosh(a);
    case kAtanh: return std::atanh(a);
    case kAdd: return a + b;
    case kSubtract: return a - b;
    case kMultiply: return a * b;
    case kDivide: return a / b;
    case kFloorDivide: return FloorDivide(a, b);
    case kFloorMod: return FloorMod(a, b);
    case kTruncateMod: return std::fmod(a, b);
    case kMaximum: return a > b || std::isnan(a) ? a : b;
    case kMinimum: return a < b || std::isnan(a) ? a : b;
    case kPow: return std::pow(a, b);
    case kSquaredDifference: return (a - b) * (a - b);
    case kAtan2: return std::atan2(a, b);
    case kChain: return Chain(a, b);
    case kChainTanh: return Chain(a, std::pow(std::cosh(b), -2));
    case kChainSigmoid: return Chain(a, std::pow(2 * std::cosh(b / 2), -2));
    case kEqual: return a == b ? 1 : 0;
    case kNotEqual: return a != b ? 1 : 0;
    case kLess: return a < b ? 1 : 0;
    case kLessEqual: return a <= b ? 1 : 0;
    case kSelect: return a != 0 ? b : c;
    case kPassIfGreater: return a > b ? c : 0;
    case kShareOfWinner: return a < b ? 0 : a == b ? c / 2 : c;
    case kMulAdd: return std::fma(a, b, c);
    case kMovingAverage: return MovingAverage(a, b, c, dtype);
    case kAnd: case kOr: case kXor: case kShiftLeft: case kShiftRight: break;
  }
  // clang-format on
  AbortOnBrokenInvariant("an integer op met floats", __FILE__, __LINE__);
}

}  // namespace flatgrad::ops
