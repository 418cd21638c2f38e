// What writing an ONNX file must know beside the standard's messages, free of protobuf.
#pragma once

#include <algorithm>

#include "io/models/onnx/file/standard.h"

namespace flatgrad::importers::onnx_format {

// ONNX has no op that stops a gradient, so an Identity that does has this for its doc_string.
inline constexpr char kStopsGradient[] = "flatgrad: stop_gradient";

// In TensorProto.DataType.
inline int NumberOf(DType dtype) {
  return static_cast<int>(std::ranges::find(kTypes, NameOf(dtype), &OnnxType::name) - kTypes);
}

}  // namespace flatgrad::importers::onnx_format
