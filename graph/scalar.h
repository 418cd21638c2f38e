// The C++ type behind each dtype, and exact conversions between single elements. Internal.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "graph/dtype.h"

namespace flatgrad {

// Storage for the 16-bit floats. From() rounds to the nearest, ties to even.
struct Float16 {
  uint16_t bits;
  static Float16 From(double value);
  float ToFloat() const;
};
struct BFloat16 {
  uint16_t bits;
  static BFloat16 From(double value);
  float ToFloat() const;
};

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// What `cast` does. Integers wrap; a float becomes an integer by truncation, saturating, with NaN
// as 0; anything but zero is true.
template <typename To, typename From>
To ConvertScalar(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsHalf<From>) {
    return ConvertScalar<To>(value.ToFloat());
  } else if constexpr (kIsHalf<To>) {
    return To::From(static_cast<double>(value));
  } else if constexpr (std::is_same_v<To, bool>) {
    return value != 0;
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    using Limits = std::numeric_limits<To>;
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    return value == value ? static_cast<To>(value) : To{0};
  } else {
    return static_cast<To>(value);
  }
}

// Calls `visit(T{})` with the C++ type of `dtype`.
template <typename Visitor>
decltype(auto) VisitDType(DType dtype, Visitor&& visit) {
  // clang-format off
  switch (dtype) {
    case kBool: return visit(bool{});
    case kInt8: return visit(int8_t{});
    case kInt16: return visit(int16_t{});
    case kInt32: return visit(int32_t{});
    case kInt64: return visit(int64_t{});
    case kUInt8: return visit(uint8_t{});
    case kUInt16: return visit(uint16_t{});
    case kUInt32: return visit(uint32_t{});
    case kUInt64: return visit(uint64_t{});
    case kFloat16: return visit(Float16{});
    case kBFloat16: return visit(BFloat16{});
    case kFloat32: return visit(float{});
    case kFloat64: break;
  }
  // clang-format on
  return visit(double{});
}

}  // namespace flatgrad
