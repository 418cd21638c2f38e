// Edits the main graph of an ONNX model in place. Every name that the file defined stays defined,
// with the same value, so subgraphs and users who ask for a value by name notice nothing.
#pragma once

#include <onnx/onnx_pb.h>

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "graph/graph.h"
#include "io/files/allowance.h"

namespace flatgrad::importers::onnx_format {

// The elements of a model's tensors. Those that the editor adds have theirs only here.
using DecodedTensors = absl::flat_hash_map<const onnx::TensorProto*, Tensor>;

// The place of a value among a node's inputs.
struct Reading {
  onnx::NodeProto* node = nullptr;
  int index = 0;

  const std::string& value() const { return node->input(index); }
  bool Is(absl::string_view op, int place) const { return index == place && node->op_type() == op; }
};

class ModelEditor {
 public:
  // `decoded` holds the initializers of every supported type. What is added is charged to
  // `allowance`.
  ModelEditor(onnx::ModelProto& model, DecodedTensors& decoded, Allowance& allowance);

  // False if the main graph defines a name twice. Such a model is refused, and not to be edited.
  bool is_sound() const { return is_sound_; }
  const onnx::GraphProto& graph() const { return graph_; }
  std::vector<onnx::NodeProto*> Nodes();  // In dependency order, without those that have no output.
  std::vector<std::string> FloatNames() const;  // Of the initializers, in the file's order.

  Tensor Floats(absl::string_view name) const;  // False unless it is an initializer of floats.
  bool IsInitializer(absl::string_view name) const { return initializers_.contains(name); }
  onnx::NodeProto* Producer(absl::string_view name) const;
  std::vector<Reading> Readers(absl::string_view name) const;

  // These return the name that they gave, which is `wanted` if that was free.
  std::string AddTensor(absl::string_view wanted, Tensor data);
  // A copy of a node, right after it, with outputs of its own.
  onnx::NodeProto& Repeat(const onnx::NodeProto& node);
  void SetInput(Reading reading, const std::string& name);

  // The only output of `node` becomes an initializer, and the node goes.
  void StoreResult(onnx::NodeProto& node, Tensor data);
  // An initializer becomes the result of a node on other initializers.
  onnx::NodeProto& Compute(const std::string& name, absl::string_view op,
                           absl::Span<const std::string> inputs);

  // Drops what was replaced, and lists the initializers as the model's IR version asks.
  void Finish();

 private:
  std::string FreshName(absl::string_view wanted);
  void Define(const std::string& name, Tensor data);
  void Index(onnx::NodeProto& node, int place);

  onnx::ModelProto& model_;
  onnx::GraphProto& graph_;
  DecodedTensors& decoded_;
  Allowance& allowance_;
  Graph names_;  // Only its names are used: those of all the graphs' values.
  absl::flat_hash_map<std::string, const onnx::TensorProto*> initializers_;
  absl::flat_hash_map<std::string, onnx::NodeProto*> producers_;
  absl::flat_hash_map<std::string, std::vector<Reading>> readers_;  // Some may be out of date.
  absl::flat_hash_map<const onnx::NodeProto*, int> places_;         // A stable sort key.
  absl::flat_hash_set<std::string> computed_;                       // Former initializers.
  bool is_sound_ = true;
};

// An integer attribute.
int64_t IntOf(const onnx::NodeProto& node, absl::string_view attribute, int64_t fallback);

}  // namespace flatgrad::importers::onnx_format
