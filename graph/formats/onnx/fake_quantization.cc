#include "flatgrad/graph/formats/onnx/fake_quantization.h"

#include <algorithm>

namespace flatgrad::onnx_format {

void JoinQuantizePairs(Graph& graph) {
  const std::vector<int> producers = graph.Producers();
  std::vector<const Tensor*> stored(graph.value_count());
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) stored[leaf.value] = &leaf.data;
  }
  // Exporters write the scale and the zero point once for each of the two nodes.
  const auto same = [&](ValueId a, ValueId b) {
    if (a == b || a == kNoValue || b == kNoValue) return a == b;
    return stored[a] != nullptr && stored[b] != nullptr && stored[a]->Identical(*stored[b]);
  };
  for (Node& node : graph.nodes) {
    if (node.op != "dequantize" || node.inputs.empty() || node.inputs[0] == kNoValue) continue;
    if (producers[node.inputs[0]] < 0) continue;
    const Node& source = graph.nodes[producers[node.inputs[0]]];
    if (source.op != "quantize" || source.inputs.size() != node.inputs.size() ||
        source.attrs != node.attrs || node.attrs.Find("dtype") != nullptr ||
        !std::equal(node.inputs.begin() + 1, node.inputs.end(), source.inputs.begin() + 1, same)) {
      continue;
    }
    node.op = "fake_quantize";
    node.inputs[0] = source.inputs[0];
  }
}

}  // namespace flatgrad::onnx_format
