#include "graph/scalar.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace flatgrad {
namespace {

// Rounds once, straight from the double, to a 16-bit float with `mantissa_bits` stored bits.
uint16_t RoundToHalf(double value, int mantissa_bits) {
  const int bias = (1 << (14 - mantissa_bits)) - 1;
  const int infinity = (2 * bias + 1) << mantissa_bits;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return sign | infinity | (1 << (mantissa_bits - 1));
  if (std::isinf(value)) return sign | infinity;
  if (value == 0) return sign;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const int steps =
      static_cast<int>(std::nearbyint(std::ldexp(std::fabs(value), mantissa_bits - exponent)));
  // `steps` holds the implicit bit, which carries into the exponent field.
  return sign | std::min(((exponent + bias - 1) << mantissa_bits) + steps, infinity);
}

}  // namespace

Float16 Float16::From(double value) { return {RoundToHalf(value, 10)}; }
BFloat16 BFloat16::From(double value) { return {RoundToHalf(value, 7)}; }

float Float16::ToFloat() const {
  const uint32_t sign = static_cast<uint32_t>(bits & 0x8000U) << 16;
  const uint32_t rest = static_cast<uint32_t>(bits & 0x7FFFU) << 13;
  if ((bits & 0x7C00U) == 0x7C00U) return std::bit_cast<float>(sign | rest | 0x7F800000U);
  return std::bit_cast<float>(sign | rest) * 0x1p112F;  // Moves the bias from 15 to 127.
}

float BFloat16::ToFloat() const { return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

}  // namespace flatgrad
