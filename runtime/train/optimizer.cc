#include "flatgrad/runtime/train/optimizer.h"

#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::runtime {
namespace {

std::vector<Optimizer> Optimizers() {
  return {
      {"sgd", "sgd_step", {}, /*counts_steps=*/false, /*default_rate=*/0.01},
      {"adam", "adam_step", {".mean", ".square"}, /*counts_steps=*/true, /*default_rate=*/0.001},
  };
}

}  // namespace

std::vector<std::string> OptimizerNames() {
  std::vector<std::string> names;
  for (const Optimizer& optimizer : Optimizers()) names.emplace_back(optimizer.name);
  return names;
}

Optimizer FindOptimizer(absl::string_view name) {
  for (const Optimizer& optimizer : Optimizers()) {
    if (name == optimizer.name) return optimizer;
  }
  Refuse("no optimizer is named ", Quoted(name), ". There are ", QuotedList(OptimizerNames()), ".");
}

OptimizerStep AppendOptimizer(Graph& graph, const Optimizer& optimizer, const Attrs& settings,
                              absl::Span<const ValueId> weights,
                              absl::Span<const ValueId> gradients) {
  OptimizerStep step{AppendInput(graph, "optimizer/rate"), AppendInput(graph, "optimizer/step")};
  std::vector<std::vector<ValueId>> states;
  for (const char* suffix : optimizer.states) {
    states.push_back(AppendZerosLike(graph, weights, suffix));
  }
  for (size_t index = 0; index < weights.size(); ++index) {
    Node node{graph.NameOf(weights[index]), optimizer.op, {}, {}, settings};
    ValueIds variables = {weights[index]};
    for (const std::vector<ValueId>& state : states) variables.push_back(state[index]);
    for (const ValueId variable : variables) {
      node.inputs.push_back(variable);
      node.outputs.push_back(graph.AddUnique(graph.NameOf(variable) + ".next"));
      step.updates.push_back({variable, node.outputs.back()});
    }
    node.inputs.insert(node.inputs.begin() + 1, gradients[index]);
    node.inputs.push_back(step.rate);
    if (optimizer.counts_steps) node.inputs.push_back(step.step);
    graph.nodes.push_back(std::move(node));
  }
  return step;
}

ValueId AppendInput(Graph& graph, absl::string_view name) {
  const ValueId input = graph.AddUnique(name);
  graph.leaves.push_back({.kind = LeafKind::kInput, .value = input});
  return input;
}

std::vector<ValueId> AppendZerosLike(Graph& graph, absl::Span<const ValueId> like,
                                     absl::string_view suffix) {
  const std::vector<const Leaf*> leaves = IndexLeaves(graph);
  std::vector<TensorType> types;
  for (const ValueId value : like) types.push_back(leaves[value]->data.type());
  std::vector<ValueId> zeros;
  for (size_t index = 0; index < like.size(); ++index) {
    zeros.push_back(graph.AppendLeaf(LeafKind::kConstant,
                                     absl::StrCat(graph.NameOf(like[index]), suffix),
                                     Tensor::Zeros(types[index])));
  }
  return zeros;
}

}  // namespace flatgrad::runtime
