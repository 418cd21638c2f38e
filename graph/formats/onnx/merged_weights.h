// PyTorch's TorchScript exporter stores tensors that happen to be equal only once, such as the zero
// biases and running means of a fresh model, and defines the others by Identity nodes at the start
// of the graph. They are distinct in the model, so they must train apart.
#pragma once

#include <onnx/onnx_pb.h>

#include <vector>

namespace flatgrad::onnx_format {

// For each such node, which are the graph's first, the position of the initialiser that it copies.
std::vector<int> MergedWeights(const onnx::ModelProto& model);

}  // namespace flatgrad::onnx_format
