// A model that was trained for quantisation, or quantised in the QDQ form, rounds each value to an
// integer and later scales it back. So does a layer that is quantised dynamically, around its
// product. No gradient would cross those integers.
#include <algorithm>

#include "base/one_of.h"
#include "io/models/onnx/meaning/meaning.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::importers::onnx_format {
namespace {

using runtime::OpKind;
using runtime::Walk;

// A new value in the body of `beside`.
ValueId AddBeside(ValueId beside, absl::string_view suffix, Graph& graph, Draft& draft) {
  const std::string name = graph.NameOf(beside);
  const ValueId added = graph.AddUnique(absl::StrCat(name, suffix));
  if (const auto body = draft.body_of.find(name); body != draft.body_of.end()) {
    draft.body_of.emplace(graph.NameOf(added), int{body->second});
  }
  return added;
}

// multiply(cast(sums), multiply(x's scale, w's scale)), where the sums are those of an integer
// layer of x, as dynamic_quantize gave it, and w.
struct DynamicLayer {
  const Node* sums;
  const Node* rounding;
  ValueId w_scale;
};

std::optional<DynamicLayer> DynamicLayerOf(const Walk& walk, ValueId floats, ValueId scales) {
  const Node* cast = walk.MadeBy(floats, {"cast", "cast_like"});
  const Node* both = walk.MadeBy(scales, {"multiply"});
  if (cast == nullptr || both == nullptr || both->inputs.size() != 2) return std::nullopt;
  const bool to_float32 = cast->op == "cast" ? AttrOr(*cast, "dtype", "") == Attr(kFloat32)
                                             : OperandOf(*cast, 1) == scales;
  const Node* sums = walk.MadeBy(cast->inputs[0], {"matmul_integer", "conv_integer"});
  const Node* rounding =
      sums == nullptr ? nullptr : walk.MadeBy(sums->inputs[0], {"dynamic_quantize"});
  if (!to_float32 || rounding == nullptr || rounding->outputs.size() != 3 ||
      OperandOf(*sums, 2) != rounding->outputs[2] || rounding->outputs[2] == kNoValue) {
    return std::nullopt;
  }
  const bool comes_first = both->inputs[0] == rounding->outputs[1];
  const ValueId w_scale = both->inputs[comes_first ? 1 : 0];
  if (!comes_first && both->inputs[1] != rounding->outputs[1]) return std::nullopt;
  // A vector of scales runs along the last axis, which only for a product is that of w's outputs.
  const Leaf* stored = w_scale == kNoValue ? nullptr : walk.StoredBehind(w_scale, OpKind::kCopy);
  if (stored == nullptr || stored->data.dtype() != kFloat32 || stored->data.rank() > 1 ||
      (stored->data.size() != 1 && sums->op != "matmul_integer")) {
    return std::nullopt;
  }
  return DynamicLayer{sums, rounding, w_scale};
}

// Each becomes a layer of floats in the QDQ form, which a back end runs on the same bytes.
void JoinDynamicLayers(Graph& graph, Draft& draft) {
  if (std::ranges::count(graph.nodes, "dynamic_quantize", &Node::op) == 0) return;
  const Walk walk(graph);
  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    std::optional<DynamicLayer> layer;
    if (node.op == "multiply" && node.inputs.size() == 2 && node.outputs[0] != kNoValue) {
      layer = DynamicLayerOf(walk, node.inputs[0], node.inputs[1]);
      if (!layer) layer = DynamicLayerOf(walk, node.inputs[1], node.inputs[0]);
    }
    if (!layer) {
      nodes.push_back(node);
      continue;
    }
    const Node& sums = *layer->sums;
    const Node& rounding = *layer->rounding;
    const auto add = [&](const char* op, ValueIds inputs, ValueId output, Attrs attrs = {}) {
      nodes.push_back({sums.name, op, std::move(inputs), {output}, std::move(attrs), sums.origin});
      return output;
    };
    const bool is_product = sums.op == "matmul_integer";
    const ValueId y = node.outputs[0];
    const ValueId x =
        add("fake_quantize", {rounding.inputs[0], rounding.outputs[1], rounding.outputs[2]},
            AddBeside(y, ".x", graph, draft));
    const ValueId w = add("dequantize", {OperandOf(sums, 1), layer->w_scale, OperandOf(sums, 3)},
                          AddBeside(y, ".w", graph, draft), {{"axis", is_product ? -1 : 0}});
    add(is_product ? "matmul" : "conv", {x, w}, y, sums.attrs);
  }
  graph.nodes = std::move(nodes);
}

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
  JoinDynamicLayers(graph, draft);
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
        floats[output] = AddBeside(output, ".floats", graph, draft);
        output = floats[output];
      }
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace flatgrad::importers::onnx_format
