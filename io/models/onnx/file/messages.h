// Walks and edits the messages of an ONNX model.
#pragma once

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace flatgrad::importers::onnx_format {

// The main graph first, and then those inside branches, loops and functions.
std::vector<onnx::GraphProto*> AllGraphs(onnx::ModelProto& model);
std::vector<onnx::TensorProto*> AllTensors(onnx::ModelProto& model);

// Calls `visit` with the name and the message of each, dense or sparse.
void ForEachInitializer(const onnx::GraphProto& graph, const auto& visit) {
  for (const auto& tensor : graph.initializer()) visit(tensor.name(), tensor);
  for (const auto& sparse : graph.sparse_initializer()) visit(sparse.values().name(), sparse);
}

// Adds the names that the graph defines, but for those inside its subgraphs, to those of `names`.
void ReserveNames(const onnx::GraphProto& graph, Graph& names);

// Adds `wanted` to the names in `names`, followed by their count if it is empty or taken. The
// stream of a random node follows from its output's name, so this rule must not change.
ValueId AddUnusedName(Graph& names, absl::string_view wanted);

void SetType(const TensorType& type, onnx::TensorProto& tensor);
void ClearElements(onnx::TensorProto& tensor);

// Declares `tensor` among the graph's inputs, as IR version 3 asks for each initializer.
void ListAsInput(const onnx::TensorProto& tensor, onnx::GraphProto& graph);

// Adds one to the main graph, without its elements.
onnx::TensorProto& DeclareInitializer(const std::string& name, const TensorType& type,
                                      onnx::ModelProto& model);

// A bool becomes an integer. There is no list of floats.
void SetAttribute(const std::string& name, const Attr& value, onnx::NodeProto& node);

// The other messages stay where they are in memory.
template <typename Message, typename Predicate>
void EraseIf(google::protobuf::RepeatedPtrField<Message>& list, const Predicate& goes) {
  const auto end = std::stable_partition(list.pointer_begin(), list.pointer_end(),
                                         [&](const Message* item) { return !goes(*item); });
  const auto kept = static_cast<int>(end - list.pointer_begin());
  list.DeleteSubrange(kept, list.size() - kept);
}

}  // namespace flatgrad::importers::onnx_format
