// Takes a trained ONNX model out of training mode.
#include "absl/container/flat_hash_set.h"
#include "graph/signature.h"
#include "io/models/onnx/writing/edits.h"

namespace flatgrad::importers::onnx_format {
namespace {

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

// All of a model's nodes, and what is known of the values between them.
struct Survey {
  std::vector<onnx::NodeProto*> nodes;
  absl::flat_hash_set<std::string> stored;
  absl::flat_hash_set<std::string> read;

  // Protobuf has bounded the depth of this recursion.
  void Add(onnx::GraphProto& graph) {
    for (const auto& tensor : graph.initializer()) stored.insert(tensor.name());
    for (const auto& output : graph.output()) read.insert(output.name());
    Add(*graph.mutable_node());
  }

  void Add(Nodes& list) {
    for (onnx::NodeProto& node : list) {
      nodes.push_back(&node);
      read.insert(node.input().begin(), node.input().end());
      const bool passes_on = node.op_type() == "Identity" || node.op_type() == "Cast";
      if (node.op_type() == "Constant" ||
          (passes_on && node.input_size() == 1 && stored.contains(node.input(0)))) {
        stored.insert(node.output().begin(), node.output().end());
      }
      for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
        if (attribute.has_g()) Add(*attribute.mutable_g());
      }
    }
  }
};

}  // namespace

void SwitchOffTrainingModes(const Graph& trained, onnx::ModelProto& model) {
  if (trained.signature().ports.switched_off.empty()) return;
  Survey survey;
  survey.Add(*model.mutable_graph());
  for (onnx::FunctionProto& function : *model.mutable_functions()) {
    survey.read.insert(function.output().begin(), function.output().end());
    survey.Add(*function.mutable_node());
  }
  survey.read.erase("");
  for (onnx::NodeProto* node : survey.nodes) {
    if (node->op_type() == "Dropout" && node->input_size() == 3 &&
        survey.stored.contains(node->input(2))) {
      node->mutable_input()->RemoveLast();
    }
    if (node->op_type() != "BatchNormalization" || node->output().empty() ||
        std::any_of(node->output().begin() + 1, node->output().end(),
                    [&](const std::string& output) { return survey.read.contains(output); })) {
      continue;
    }
    // Before opset 14, further outputs alone mean training.
    node->mutable_output()->DeleteSubrange(1, node->output_size() - 1);
    for (onnx::AttributeProto& attribute : *node->mutable_attribute()) {
      if (attribute.name() == "training_mode") attribute.set_i(0);
    }
  }
}

}  // namespace flatgrad::importers::onnx_format
