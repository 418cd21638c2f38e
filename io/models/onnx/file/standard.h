// The domains and the numbers of types that ONNX's standard fixes, free of protobuf.
#pragma once

#include "graph/dtype.h"
#include "io/models/kit/unsupported.h"

namespace flatgrad::importers::onnx_format {

inline constexpr absl::string_view kMlDomain = "ai.onnx.ml";
inline constexpr absl::string_view kMicrosoftDomain = "com.microsoft";
// Its weights lie in blocks whose size is that of one CPU's vectors, which the file does not state.
inline constexpr absl::string_view kBlockedLayoutDomain = "com.microsoft.nchwc";
inline constexpr absl::string_view kPreviewDomain = "ai.onnx.preview";
inline constexpr absl::string_view kTrainingDomain = "ai.onnx.preview.training";

inline constexpr int64_t kNewestOpset = 29;  // Of the standard's own domain, that the rules follow.

struct OnnxType {
  absl::string_view name;  // Those that we have are spelled as our dtypes.
  int bits;
};

// By their numbers in TensorProto.DataType.
inline constexpr OnnxType kTypes[] = {
    {"undefined", 0},      {"float32", 32},     {"uint8", 8},          {"int8", 8},
    {"uint16", 16},        {"int16", 16},       {"int32", 32},         {"int64", 64},
    {"string", 0},         {"bool", 8},         {"float16", 16},       {"float64", 64},
    {"uint32", 32},        {"uint64", 64},      {"complex64", 64},     {"complex128", 128},
    {"bfloat16", 16},      {"float8e4m3fn", 8}, {"float8e4m3fnuz", 8}, {"float8e5m2", 8},
    {"float8e5m2fnuz", 8}, {"uint4", 4},        {"int4", 4},           {"float4e2m1", 4},
    {"float8e8m0", 8},     {"uint2", 2},        {"int2", 2},           {"float6e2m3", 6},
    {"float6e3m2", 6}};

inline bool IsKnownType(int64_t type) { return type >= 0 && type < std::ssize(kTypes); }

// A type that we lack is Unsupported, under its name.
inline DType DTypeOf(int64_t type) {
  if (!IsKnownType(type)) Unsupported("type ", type);
  const std::optional<DType> dtype = DTypeNamed(kTypes[type].name);
  if (!dtype) Unsupported("type ", kTypes[type].name);
  return *dtype;
}

// The bits that one element takes in a file; 0 for strings and for an unknown type.
inline int BitsOf(int64_t type) { return IsKnownType(type) ? kTypes[type].bits : 0; }

}  // namespace flatgrad::importers::onnx_format
