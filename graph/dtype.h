// Element types, their names and how they promote.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"

namespace flatgrad {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};
using enum DType;
inline constexpr int kDTypeCount = 13;

constexpr bool IsFloat(DType dtype) { return dtype >= kFloat16; }
constexpr bool IsHalf(DType dtype) { return dtype == kFloat16 || dtype == kBFloat16; }
constexpr bool IsInteger(DType dtype) { return dtype >= kInt8 && dtype <= kUInt64; }
constexpr bool IsUnsigned(DType dtype) { return dtype >= kUInt8 && dtype <= kUInt64; }

// Bytes in one element.
constexpr int SizeOf(DType dtype) {
  constexpr int kSizes[kDTypeCount] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

// NumPy's name, such as "float32".
absl::string_view NameOf(DType dtype);
std::optional<DType> DTypeNamed(absl::string_view name);

// The type in which mixed operands meet: bool < integer < float, then the wider.
DType Promote(DType a, DType b);

}  // namespace flatgrad
