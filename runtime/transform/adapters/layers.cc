#include "runtime/transform/adapters/layers.h"

#include <algorithm>

#include "base/refusal.h"
#include "runtime/transform/adapters/module_names.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

class LayerFinder {
 public:
  // The leaves of `body` that are the model's own have their names there in `stored`.
  LayerFinder(const Graph& body, const std::map<ValueId, std::string>& stored)
      : body_(body),
        stored_(stored),
        walk_(body),
        fed_(Descendants(body, body.LeavesOf(LeafKind::kInput))),
        readers_(body.value_count()) {
    for (const Node& node : body.nodes) {
      for (const ValueId input : node.inputs) {
        if (input != kNoValue) readers_[input].push_back(&node);
      }
    }
  }

  std::vector<Layer> Find(const Evaluator& evaluator) const {
    std::vector<Layer> layers;
    std::vector<ValueId> weights;
    for (const Node& node : body_.nodes) {
      if (std::optional<Layer> layer = LayerOf(node)) {
        weights.push_back(node.inputs[layer->weights_come_first ? 0 : 1]);
        layers.push_back(*std::move(layer));
      }
    }
    if (layers.empty()) return {};
    const std::vector<TensorType> types = evaluator.TypesOf(body_, weights, {});
    std::vector<ValueId> inputs;
    for (size_t index = 0; index < layers.size(); ++index) {
      Layer& layer = layers[index];
      layer.type = types[index];
      if (layer.type.shape.size() == 2 && HasInputsFirst(layer))
        std::ranges::reverse(layer.type.shape);
      inputs.push_back(layer.input);
    }
    std::erase_if(layers, [](const Layer& layer) {
      const size_t rank = layer.type.shape.size();
      return !IsFloat(layer.type.dtype) || layer.type.size() == 0 ||
             (layer.is_conv() ? rank < 3 : rank != 2);
    });
    const std::vector<bool> leads_on = body_.Ancestors(inputs);
    const std::vector<bool> scores = Scores();
    for (Layer& layer : layers) layer.is_last = scores[layer.result] && !leads_on[layer.result];
    return layers;
  }

 private:
  // Of the node's own operand.
  static bool HasInputsFirst(const Layer& layer) {
    if (layer.is_conv()) return false;
    return layer.weights_come_first ? TypedAttr(layer.node, "transpose_a", false).AsBool()
                                    : !TypedAttr(layer.node, "transpose_b", false).AsBool();
  }

  bool IsLayer(const Node& node) const {
    return walk_.Is(node, {"matmul", "gemm", "conv"}) && OperandOf(node, 1) != kNoValue &&
           node.outputs[0] != kNoValue && fed_[node.inputs[0]] != fed_[node.inputs[1]] &&
           (node.op != "conv" || fed_[node.inputs[0]]) &&
           TypedAttr(node, "alpha", 1.0).AsFloat() == 1 && TypedAttr(node, "group", 1).AsInt() == 1;
  }

  std::optional<Layer> LayerOf(const Node& node) const {
    if (!IsLayer(node)) return std::nullopt;
    Layer layer{.function = body_.name, .node = node, .result = node.outputs[0]};
    layer.weights_come_first = !fed_[node.inputs[0]];
    layer.input = node.inputs[layer.weights_come_first ? 1 : 0];
    // A layer that is quantised dynamically rounds its own input, and the update need not.
    if (const Node* rounding = walk_.MadeBy(layer.input, {"fake_quantize"});
        rounding != nullptr && rounding->name == node.name) {
      layer.input = rounding->inputs[0];
    }
    layer.inputs_first = HasInputsFirst(layer);
    ValueId value = node.inputs[layer.weights_come_first ? 0 : 1];
    for (int step = 0; walk_.IndexOf(value) >= 0; ++step) {
      const Node& source = body_.nodes[walk_.IndexOf(value)];
      if (step == Walk::kMostSteps || OperandOf(source, 0) == kNoValue) return std::nullopt;
      const std::optional<Ints> order = walk_.ListOf(source, "permutation");
      if (walk_.Is(source, {"transpose"}) && !layer.is_conv() &&
          (order == Ints() || order == Ints{1, 0})) {
        if (layer.inputs_first) layer.inputs_first = !*layer.inputs_first;
      } else if (!walk_.Is(source, {OpKind::kCopyOrCast})) {
        layer.inputs_first.reset();
      }
      value = source.inputs[0];
    }
    const Leaf* leaf = walk_.LeafOf(value);
    if (leaf == nullptr || !stored_.contains(value)) return std::nullopt;
    if (!IsFloat(*leaf->dtype)) layer.inputs_first.reset();
    layer.stored = stored_.at(value);
    layer.is_shared = IsReadElsewhere(value);
    FollowResult(layer);
    return layer;
  }

  // The reader leaves a layer of integers, unread, beside the float one that it makes of it.
  bool IsReadElsewhere(ValueId stored) const {
    std::vector<ValueId> waiting = {stored};
    for (size_t next = 0; next < waiting.size() && next < Walk::kMostSteps; ++next) {
      for (const Node* reader : readers_[waiting[next]]) {
        if (!ReadsAny(*reader, fed_)) {
          if (reader->outputs[0] != kNoValue) waiting.push_back(reader->outputs[0]);
        } else if (!IsLayer(*reader) && !walk_.Is(*reader, {"matmul_integer", "conv_integer"})) {
          return true;
        }
      }
    }
    return waiting.size() > Walk::kMostSteps;
  }

  // One node of a file may have become the product, a sum with its bias, and a copy.
  void FollowResult(Layer& layer) const {
    ValueId bias = OperandOf(layer.node, 2);
    for (int step = 0; step < Walk::kMostSteps && readers_[layer.result].size() == 1; ++step) {
      const Node& next = *readers_[layer.result][0];
      const bool adds = bias == kNoValue && walk_.Is(next, {"add"}) && next.inputs.size() == 2;
      if (adds) bias = next.inputs[next.inputs[0] == layer.result ? 1 : 0];
      const bool goes_on = adds ? stored_.contains(bias) : walk_.Is(next, {"identity"});
      if (!goes_on || next.name != layer.node.name || next.outputs[0] == kNoValue) break;
      layer.result = next.outputs[0];
    }
    if (stored_.contains(bias)) layer.bias = stored_.at(bias);
  }

  // The values of which an output is no more than a function of each element or row.
  std::vector<bool> Scores() const {
    std::vector<bool> scores = Marked(body_, body_.outputs);
    for (auto node = body_.nodes.rbegin(); node != body_.nodes.rend(); ++node) {
      const auto is_fed = [&](ValueId input) { return input != kNoValue && fed_[input]; };
      if (!ProducesAny(*node, scores)) continue;
      if (walk_.Is(*node, {"add", "multiply", "divide"})) {
        if (std::ranges::count_if(node->inputs, is_fed) == 1) MarkOperands(*node, scores);
      } else if (walk_.Is(*node, {OpKind::kRearrangement, OpKind::kActivation, OpKind::kDropout,
                                  OpKind::kRounding, OpKind::kCut, OpKind::kClassLoss,
                                  OpKind::kElementLoss, "as_float", "softmax", "log_softmax"})) {
        scores[node->inputs[0]] = true;
      }
    }
    return scores;
  }

  const Graph& body_;
  const std::map<ValueId, std::string>& stored_;
  const Walk walk_;
  const std::vector<bool> fed_;
  std::vector<absl::InlinedVector<const Node*, 2>> readers_;
};

// In a branch, the stored tensors that the node passes in are taken for its own.
std::vector<Layer> LayersOfBranch(const Graph& graph, const Node& node, Graph body,
                                  const Evaluator& evaluator) {
  const std::vector<const Leaf*> leaves = IndexLeaves(graph);
  std::map<ValueId, std::string> stored;
  size_t operand = 1;
  for (Leaf& leaf : body.leaves) {
    if (leaf.kind != LeafKind::kInput) continue;
    const ValueId given = OperandOf(node, operand++);
    if (given == kNoValue || leaves[given] == nullptr || leaves[given]->kind == LeafKind::kInput)
      continue;
    const Tensor& data = leaves[given]->data;
    leaf = {LeafKind::kConstant, leaf.value, data.dtype(), data.shape(), data};
    stored[leaf.value] = graph.NameOf(given);
  }
  std::vector<Layer> layers = LayerFinder(body, stored).Find(evaluator);
  NameModules(graph, body, layers);
  return layers;
}

}  // namespace

std::vector<Layer> FindLayers(const Graph& graph, const Evaluator& evaluator) {
  std::map<ValueId, std::string> stored;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) stored[leaf.value] = graph.NameOf(leaf.value);
  }
  std::vector<Layer> layers = LayerFinder(graph, stored).Find(evaluator);
  NameModules(graph, graph, layers);
  std::map<std::string, int> calls;
  for (const Node& node : graph.nodes) {
    for (const std::string& name : BranchesOf(node)) ++calls[name];
  }
  for (const Node& node : graph.nodes) {
    for (const std::string& name : BranchesOf(node)) {
      const Graph* body = graph.FindFunction(name);
      if (body == nullptr || calls[name] > 1) continue;
      std::ranges::move(LayersOfBranch(graph, node, *body, evaluator), std::back_inserter(layers));
    }
  }
  return layers;
}

Graph& BodyNamed(Graph& graph, const std::string& function) {
  if (function.empty()) return graph;
  const auto found = std::ranges::find(graph.functions, function, &Graph::name);
  Require(found != graph.functions.end(), "the graph has no function named ", Quoted(function),
          ".");
  return *found;
}

std::vector<std::string> BranchesOf(const Node& node) {
  if (node.op != "if") return {};
  return {TypedAttr(node, "then", "").AsString(), TypedAttr(node, "else", "").AsString()};
}

}  // namespace flatgrad::runtime
