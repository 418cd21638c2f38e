#include "graph/dtype.h"

#include <algorithm>

namespace flatgrad {
namespace {

constexpr absl::string_view kNames[kDTypeCount] = {
    "bool",   "int8",   "int16",   "int32",    "int64",   "uint8",  "uint16",
    "uint32", "uint64", "float16", "bfloat16", "float32", "float64"};

}  // namespace

absl::string_view NameOf(DType dtype) { return kNames[static_cast<int>(dtype)]; }

std::optional<DType> DTypeNamed(absl::string_view name) {
  const auto* found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames)) return std::nullopt;
  return static_cast<DType>(found - std::begin(kNames));
}

DType Promote(DType a, DType b) {
  const DType low = std::min(a, b);
  const DType high = std::max(a, b);
  if (low == kFloat16 && high == kBFloat16) return kFloat32;
  if (IsInteger(low) && !IsUnsigned(low) && IsUnsigned(high)) {
    const DType holds_unsigned = high == kUInt8 ? kInt16 : high == kUInt16 ? kInt32 : kInt64;
    return std::max(low, holds_unsigned);
  }
  return high;
}

}  // namespace flatgrad
