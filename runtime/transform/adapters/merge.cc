#include "runtime/transform/adapters/merge.h"

#include <algorithm>
#include <set>

#include "base/about.h"
#include "base/refusal.h"
#include "graph/elements.h"
#include "graph/graph_builder.h"
#include "graph/signature.h"
#include "runtime/transform/adapters/layers.h"
#include "runtime/transform/values/stored_records.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// Gives each layer's result back to its own node.
void DropSums(Graph& body, const Adapter& adapter, const std::string& function) {
  absl::flat_hash_map<ValueId, ValueId> results;  // By their plain values.
  std::vector<bool> is_result(body.value_count());
  for (const Adapter::Layer& layer : adapter.layers) {
    if (layer.function != function) continue;
    const ValueId result = ValueOfAdapter(body, layer.result);
    results[ValueOfAdapter(body, layer.plain)] = result;
    is_result[result] = true;
  }
  std::erase_if(body.nodes, [&](const Node& node) { return ProducesAny(node, is_result); });
  for (Node& node : body.nodes) {
    for (ValueId& output : node.outputs) {
      if (results.contains(output)) output = results[output];
    }
  }
}

// Drops the marked leaves with all that follows from them, and the numbers that only that read. A
// branch only loses those operands, and its sides what they made of them.
void DropAllFrom(Graph& graph, Graph& body, std::vector<bool> gone) {
  std::vector<bool> was_read(body.value_count());
  std::vector<bool> is_read(body.value_count());
  for (Node& node : std::exchange(body.nodes, {})) {
    const std::vector<std::string> branches =
        &body == &graph ? BranchesOf(node) : std::vector<std::string>();
    for (const std::string& branch : branches) {
      Graph& side = BodyNamed(graph, branch);
      std::vector<bool> passed(side.value_count());
      size_t operand = 1;
      for (const ValueId input : side.LeavesOf(LeafKind::kInput)) {
        const ValueId given = OperandOf(node, operand++);
        passed[input] = given != kNoValue && gone[given];
      }
      DropAllFrom(graph, side, std::move(passed));
    }
    while (!branches.empty() && node.inputs.size() > 1 && node.inputs.back() != kNoValue &&
           gone[node.inputs.back()])
      node.inputs.pop_back();
    const bool goes = ReadsAny(node, gone);
    MarkOperands(node, goes ? was_read : is_read);
    goes ? MarkOutputs(node, gone) : body.nodes.push_back(std::move(node));
  }
  std::erase_if(body.leaves, [&](const Leaf& leaf) {
    const bool goes = gone[leaf.value] || (leaf.kind == LeafKind::kConstant &&
                                           was_read[leaf.value] && !is_read[leaf.value]);
    if (goes && &body == &graph)
      graph.EditSignature().tensors.by_name.erase(graph.NameOf(leaf.value));
    return goes;
  });
}

// [rows, all the rest]
Tensor AsMatrix(const Tensor& tensor) {
  Require(tensor.rank() > 1 && tensor.size() > 0,
          "the model's signature does not fit its adapter.");
  return tensor.Reshaped({tensor.shape()[0], tensor.size() / tensor.shape()[0]});
}

// weights + up x down, or the same with that product transposed.
Evaluator::Trial Summing(bool inputs_first, const Evaluator& evaluator) {
  GraphBuilder builder;
  for (const char* name : {"weights", "up", "down"}) builder.Input(name);
  builder.Output(
      builder.Apply("gemm", {inputs_first ? "down" : "up", inputs_first ? "up" : "down", "weights"},
                    "sum", {{"transpose_a", inputs_first}, {"transpose_b", inputs_first}}));
  const Graph graph = OrRefuse(std::move(builder).Build());
  return evaluator.Prepare(graph, graph.outputs);
}

}  // namespace

ValueId ValueOfAdapter(const Graph& graph, const std::string& name) {
  Require(graph.Find(name) != kNoValue, "the model's signature has an adapter with the value ",
          Quoted(name), ", which its graph lacks.");
  return graph.Find(name);
}

void ForgetAdapter(Graph& graph) {
  const auto adapter = std::exchange(graph.EditSignature().tensors.adapter, nullptr);
  const std::set<std::string> frozen(adapter->frozen.begin(), adapter->frozen.end());
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kConstant && frozen.contains(graph.NameOf(leaf.value)))
      SetRole(graph, leaf, Role::kTrains,
              {Authority::kGuess, "it trained before it had an adapter"});
  }
}

void RemoveAdapter(Graph& graph) {
  const std::shared_ptr<const Adapter> adapter = graph.signature().tensors.adapter;
  DropSums(graph, *adapter, "");
  for (Graph& function : graph.functions) DropSums(function, *adapter, function.name);
  std::vector<bool> gone(graph.value_count());
  for (const auto& [name, module] : adapter->modules) {
    gone[ValueOfAdapter(graph, module.a)] = gone[ValueOfAdapter(graph, module.b)] = true;
  }
  DropAllFrom(graph, graph, std::move(gone));
  ForgetAdapter(graph);
  graph = About("the adapter cannot come off",
                [&] { return OrRefuse(GraphBuilder(std::move(graph)).Build()); });
}

void RequireMergeable(const Graph& graph, bool may_stay_beside) {
  for (const Adapter::Layer& layer : graph.signature().tensors.adapter->layers) {
    if (!layer.weights.empty() || (may_stay_beside && layer.product_of && layer.function.empty()))
      continue;
    Refuse(
        "the adapter cannot go into the weights that give ", Quoted(layer.result),
        ": they are quantised, and rounding would lose most of it, or they serve elsewhere too. ",
        may_stay_beside
            ? "Nor can an ONNX file hold it beside such a layer. Save the model as .fg, or the "
              "adapter as .safetensors."
            : "An .onnx or .fg file that is saved without --merge holds it beside them.");
  }
}

void MergeAdapter(Graph& graph, const Evaluator& evaluator, std::vector<SideUpdate>* beside) {
  RequireMergeable(graph, beside != nullptr);
  const std::shared_ptr<const Adapter> adapter = graph.signature().tensors.adapter;
  std::vector<ValueId> factors;
  for (const Adapter::Layer& layer : adapter->layers) {
    factors.insert(factors.end(),
                   {ValueOfAdapter(graph, layer.down), ValueOfAdapter(graph, layer.up)});
  }
  const std::vector<Tensor> values = evaluator.Prepare(graph, factors)({});
  const Evaluator::Trial sums[] = {Summing(false, evaluator), Summing(true, evaluator)};
  std::set<std::string> done;  // A module may be called several times.
  const Tensor* next = values.data();
  for (const Adapter::Layer& layer : adapter->layers) {
    const Tensor down = AsMatrix(*next++);
    const Tensor up = AsMatrix(*next++);
    if (layer.weights.empty()) {
      beside->push_back({layer.input, layer.result, Permuted(down, {1, 0}).Cast(*layer.product_of),
                         Permuted(up, {1, 0}).Cast(*layer.product_of)});
    } else if (done.insert(layer.weights).second) {
      Leaf* leaf = graph.FindLeaf(ValueOfAdapter(graph, layer.weights));
      Require(leaf != nullptr && leaf->data, "the model's signature does not fit its adapter.");
      const Tensor sum = sums[layer.inputs_first ? 1 : 0](
          {{"weights", AsMatrix(leaf->data.Resident())}, {"up", up}, {"down", down}})[0];
      leaf->data = sum.Cast(leaf->data.dtype()).Reshaped(leaf->data.shape());
    }
  }
  RemoveAdapter(graph);
}

}  // namespace flatgrad::runtime
