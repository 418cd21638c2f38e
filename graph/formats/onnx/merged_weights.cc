#include "flatgrad/graph/formats/onnx/merged_weights.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"

namespace flatgrad::onnx_format {

std::vector<int> MergedWeights(const onnx::ModelProto& model) {
  if (model.producer_name() != "pytorch") return {};
  const onnx::GraphProto& graph = model.graph();
  absl::flat_hash_map<absl::string_view, int> positions;
  for (int index = 0; index < graph.initializer_size(); ++index) {
    positions[graph.initializer(index).name()] = index;
  }
  // A copy that the model returns is the model's own doing.
  for (const onnx::ValueInfoProto& output : graph.output()) positions[output.name()] = -1;

  std::vector<int> sources;
  for (const onnx::NodeProto& node : graph.node()) {
    if (node.op_type() != "Identity" || !absl::StartsWith(node.name(), "Identity_") ||
        node.input_size() != 1 || node.output_size() != 1 || positions.contains(node.output(0))) {
      break;
    }
    const auto source = positions.find(node.input(0));
    if (source == positions.end() || source->second < 0) break;
    sources.push_back(source->second);
  }
  return sources;
}

}  // namespace flatgrad::onnx_format
