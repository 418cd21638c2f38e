// Writes a model as protobuf would, but its weights straight from where they lie, with no copy.
#pragma once

#include <onnx/onnx_pb.h>

#include "absl/container/flat_hash_map.h"
#include "base/os.h"

namespace flatgrad::importers::onnx_format {

// The raw data of some tensors, which do not hold it themselves.
using RawData = absl::flat_hash_map<onnx::TensorProto*, SharedBytes>;

// With that data the model must stay under 2 GiB. It is of no more use afterwards.
void StreamModel(onnx::ModelProto& model, RawData raw_data, ByteSink sink);

}  // namespace flatgrad::importers::onnx_format
