#include "io/models/onnx/meaning/fake_quantization.h"

#include <algorithm>

namespace flatgrad::importers::onnx_format {
namespace {

void JoinAdjacentPairs(Graph& graph) {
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

// Whether the node's first result is a choice among elements, those of this operand included, that
// is the same in floats as in integers. All the results of a split are.
bool ChoosesFrom(const Node& node, size_t operand) {
  constexpr absl::string_view kFromAny[] = {"clip", "concat", "maximum", "minimum"};
  constexpr absl::string_view kFromFirst[] = {"broadcast_to",
                                              "depth_to_space",
                                              "expand_dims",
                                              "flatten",
                                              "gather",
                                              "gather_elements",
                                              "gather_nd",
                                              "global_max_pool",
                                              "identity",
                                              "max_pool",
                                              "pad",
                                              "reduce_max",
                                              "reduce_min",
                                              "relu",
                                              "reshape",
                                              "slice",
                                              "space_to_depth",
                                              "split",
                                              "squeeze",
                                              "tile",
                                              "transpose"};
  if (std::ranges::count(kFromAny, node.op) > 0) return true;
  if (node.op == "where") return operand > 0;
  if (operand > 0) return false;
  if (node.op == "cast") {
    const Attr* dtype = node.attrs.Find("dtype");
    return dtype != nullptr && *dtype == Attr(kInt32);
  }
  if (node.op == "resize" || node.op == "upsample") {
    const Attr* mode = node.attrs.Find("mode");
    return mode == nullptr || *mode == "nearest";
  }
  return std::ranges::count(kFromFirst, node.op) > 0;
}

// The places of the marked operands whose elements reach the node's result.
Ints Passing(const Node& node, const std::vector<bool>& marked) {
  Ints places;
  for (int64_t place = 0; place < std::ssize(node.inputs); ++place) {
    if (node.inputs[place] == kNoValue || !marked[node.inputs[place]]) continue;
    if (node.op == "dequantize" ? place == 0 : ChoosesFrom(node, place)) places.push_back(place);
  }
  return places;
}

// The values that follow from a quantize by such nodes alone, and lead to a dequantize likewise.
std::vector<bool> ValuesBetweenPairs(const Graph& graph) {
  std::vector<bool> quantized(graph.value_count());
  for (const Node& node : graph.nodes) {
    if (node.op == "dequantize" || (node.op != "quantize" && Passing(node, quantized).empty())) {
      continue;
    }
    const size_t count = node.op == "split" ? node.outputs.size() : 1;
    for (const ValueId output : absl::MakeConstSpan(node.outputs).first(count)) {
      if (output != kNoValue) quantized[output] = true;
    }
  }
  std::vector<bool> between(graph.value_count());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (node->op != "dequantize" && !ProducesAny(*node, between)) continue;
    for (const int64_t place : Passing(*node, quantized)) between[node->inputs[place]] = true;
  }
  return between;
}

}  // namespace

void JoinQuantizePairs(Graph& graph, Draft& draft) {
  JoinAdjacentPairs(graph);
  const std::vector<bool> between = ValuesBetweenPairs(graph);
  std::vector<ValueId> floats(graph.value_count(), kNoValue);
  const auto read_floats = [&](Node& node) {
    for (const int64_t place : Passing(node, between))
      node.inputs[place] = floats[node.inputs[place]];
  };
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (node.op == "dequantize" && !Passing(node, between).empty()) {
      read_floats(node);
      node.op = "dequantize_floats";
    } else if (ProducesAny(node, between)) {
      Node& copy = graph.nodes.emplace_back(node);
      read_floats(copy);
      if (node.op == "quantize") copy.op = "quantize_to_floats";
      if (node.op == "cast") copy.attrs.Set("dtype", kFloat32);
      for (ValueId& output : copy.outputs) {
        if (output == kNoValue) continue;
        const std::string name = graph.NameOf(output);
        floats[output] = graph.AddUnique(name + ".floats");
        output = floats[output];
        if (const auto body = draft.body_of.find(name); body != draft.body_of.end()) {
          draft.body_of.emplace(graph.NameOf(output), int{body->second});
        }
      }
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace flatgrad::importers::onnx_format
