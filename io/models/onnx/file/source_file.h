// What a graph remembers of its ONNX file, so that weights can be written back whatever has become
// of that file since. It holds no second copy of the weights.
#pragma once

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/os.h"
#include "io/models/kit/source_file.h"

namespace flatgrad {

struct OnnxSource : SourceFile {
  OnnxSource() : SourceFile(".onnx") {}

  // The model, as its module was restored, without the elements of its large tensors.
  std::string skeleton;
  // For each leaf that is an initializer or a Constant node: the number of its graph in AllGraphs,
  // and its name there. The graph's leaf has an initializer's elements.
  std::map<std::string, std::pair<int, std::string>> places;
  // By their numbers in AllTensors, the other elements that the skeleton lacks.
  std::map<int, SharedBytes> elements;
  absl::Status unreadable;  // Why one of those is missing, if no node needed it.
  // The leaves that are not initializers, to tell which have changed.
  NamedTensors as_read;
};

namespace importers::onnx_format {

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

// The other messages stay where they are in memory.
template <typename Message, typename Predicate>
void EraseIf(google::protobuf::RepeatedPtrField<Message>& list, const Predicate& goes) {
  const auto end = std::stable_partition(list.pointer_begin(), list.pointer_end(),
                                         [&](const Message* item) { return !goes(*item); });
  const auto kept = static_cast<int>(end - list.pointer_begin());
  list.DeleteSubrange(kept, list.size() - kept);
}

}  // namespace importers::onnx_format
}  // namespace flatgrad
