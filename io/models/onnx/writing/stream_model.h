// Writes a model as protobuf would, but its weights straight from where they lie, with no copy.
#pragma once

#include <onnx/onnx_pb.h>

#include "absl/container/flat_hash_map.h"
#include "base/os.h"
#include "io/files/output_file.h"

namespace flatgrad::importers::onnx_format {

// The raw data of some tensors, which do not hold it themselves.
using RawData = absl::flat_hash_map<onnx::TensorProto*, SharedBytes>;

// The data goes into the file, unless that would pass protobuf's 2 GiB; then it goes into a new
// file beside it. The model is of no more use afterwards.
void SaveOnnxFile(onnx::ModelProto& model, const RawData& elements, const std::string& path,
                  const WriteOptions& options);

}  // namespace flatgrad::importers::onnx_format
