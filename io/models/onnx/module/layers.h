// How PyTorch names and lays out the tensors of its layers, for both of its exporters.
#pragma once

#include <string>

#include "graph/stored_tensors.h"
#include "io/models/onnx/module/model_editor.h"

namespace flatgrad::importers::onnx_format {

// A longer name of a node or a tensor says nothing about the module. Many tensors may get a copy.
inline constexpr size_t kMaxPathBytes = 1024;

// "a.b" and "c" for "a.b.c".
std::string ParentOf(absl::string_view name);
std::string LastPartOf(absl::string_view name);
std::string MemberName(absl::string_view module, absl::string_view name);  // The module may be "".

// "linear" for "linear_2": exporters number a name that comes up again.
absl::string_view Unnumbered(absl::string_view name);

// Whether an exporter made the name up.
bool IsMadeUp(absl::string_view name);

bool IsRecurrent(const onnx::NodeProto& node);

// What the weights (operand 1 or 2) or the biases (3) of a recurrent node are made of. The node is
// layer `layer` of `module`, and ONNX has its gates in another order.
StoredTensor RecurrentTensor(Reading reading, const Tensor& data, absl::string_view module,
                             int layer);

// Whether the layer has a third operand.
bool HasBias(const onnx::NodeProto& layer);

// Where a product or convolution gets its bias: its third operand, or the other operand of the Add
// that alone reads its result. False as a node if there is none.
Reading BiasOf(const ModelEditor& editor, onnx::NodeProto& layer);

}  // namespace flatgrad::importers::onnx_format
