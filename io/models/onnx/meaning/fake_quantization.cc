// A model that was trained for quantisation, or quantised in the QDQ form, rounds each value to an
// integer and later scales it back. No gradient would cross that integer.
#include <algorithm>

#include "base/one_of.h"
#include "io/models/onnx/meaning/meaning.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::importers::onnx_format {
namespace {

using runtime::OpKind;
using runtime::Walk;

void JoinAdjacentPairs(const Walk& walk, Graph& graph) {
  const auto is_stored = [](const Leaf* leaf) {
    return leaf != nullptr && leaf->kind != LeafKind::kInput;
  };
  // Exporters write the scale and the zero point once for each of the two nodes.
  const auto same = [&](ValueId a, ValueId b) {
    return a == b || (is_stored(walk.LeafOf(a)) && is_stored(walk.LeafOf(b)) &&
                      walk.LeafOf(a)->data.Identical(walk.LeafOf(b)->data));
  };
  for (Node& node : graph.nodes) {
    const Node* source =
        node.op == "dequantize" ? walk.MadeBy(OperandOf(node, 0), {"quantize"}) : nullptr;
    if (source == nullptr || source->attrs != node.attrs || node.attrs.Find("dtype") != nullptr ||
        !std::equal(node.inputs.begin() + 1, node.inputs.end(), source->inputs.begin() + 1,
                    source->inputs.end(), same)) {
      continue;
    }
    node.op = "fake_quantize";
    node.inputs[0] = source->inputs[0];
  }
}

// Whether the node's first result is a choice among elements, those of this operand included, that
// is the same in floats as in integers. All the results of a split are.
bool ChoosesFrom(const Walk& walk, const Node& node, size_t operand) {
  if (IsOneOf(node.op, {"clip", "concat", "maximum", "minimum"})) return true;
  if (node.op == "where") return operand > 0;
  if (operand > 0) return false;
  if (node.op == "cast") return AttrOr(node, "dtype", "") == Attr(kInt32);
  if (walk.Is(node, {OpKind::kResize})) return AttrOr(node, "mode", "nearest") == "nearest";
  return walk.Is(node, {OpKind::kRearrangement, OpKind::kCut, OpKind::kRepeat, "depth_to_space",
                        "space_to_depth", "gather", "gather_elements", "gather_nd", "max_pool",
                        "global_max_pool", "reduce_max", "reduce_min", "relu"});
}

// The places of the marked operands whose elements reach the node's result.
Ints Passing(const Walk& walk, const Node& node, const std::vector<bool>& marked) {
  Ints places;
  for (int64_t place = 0; place < std::ssize(node.inputs); ++place) {
    if (node.inputs[place] == kNoValue || !marked[node.inputs[place]]) continue;
    if (node.op == "dequantize" ? place == 0 : ChoosesFrom(walk, node, place))
      places.push_back(place);
  }
  return places;
}

// The values that follow from a quantize by such nodes alone, and lead to a dequantize likewise.
std::vector<bool> ValuesBetweenPairs(const Walk& walk) {
  const Graph& graph = walk.graph();
  std::vector<bool> quantized(graph.value_count());
  for (const Node& node : graph.nodes) {
    if (node.op == "dequantize" ||
        (node.op != "quantize" && Passing(walk, node, quantized).empty())) {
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
    for (const int64_t place : Passing(walk, *node, quantized)) between[node->inputs[place]] = true;
  }
  return between;
}

}  // namespace

void JoinQuantizePairs(Graph& graph, Draft& draft) {
  const Walk walk(graph);
  JoinAdjacentPairs(walk, graph);
  const std::vector<bool> between = ValuesBetweenPairs(walk);
  std::vector<ValueId> floats(graph.value_count(), kNoValue);
  const auto read_floats = [&](Node& node) {
    for (const int64_t place : Passing(walk, node, between))
      node.inputs[place] = floats[node.inputs[place]];
  };
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (node.op == "dequantize" && !Passing(walk, node, between).empty()) {
      read_floats(node);
      node.op = "dequantize_floats";
      node.attrs.Erase("range");  // Its integers were clipped as they were made.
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
