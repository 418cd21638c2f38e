#include "runtime/train/step/non_finite.h"

#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "base/refusal.h"
#include "graph/metadata.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/recognise/stabilise.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {

bool AllFinite(const Tensor& tensor) {
  if (!IsFloat(tensor.dtype())) return true;
  if (tensor.dtype() == kFloat64) {
    return std::all_of(tensor.data<double>(), tensor.data<double>() + tensor.size(),
                       [](double x) { return std::isfinite(x); });
  }
  const Tensor floats = tensor.Cast(kFloat32);
  return std::all_of(floats.data<float>(), floats.data<float>() + floats.size(),
                     [](float x) { return std::isfinite(x); });
}

Graph ReplayGraph(const ForwardPass& pass, const LeafTensors& leaves) {
  Graph graph = pass.training;
  graph.outputs = graph.losses = pass.losses;
  graph.metadata.erase(metadata::kRandomKey);
  const std::vector<bool> needed = graph.Ancestors(pass.losses);
  std::erase_if(graph.nodes, [&](const Node& node) { return !ProducesAny(node, needed); });
  std::erase_if(graph.leaves, [&](const Leaf& leaf) { return !needed[leaf.value]; });
  const std::vector<bool> trained = Marked(graph, pass.weights);
  std::vector<bool> is_ours(graph.value_count());
  for (const auto& [input, zeros] : pass.inputs.Zeros()) is_ours[input] = true;
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kInput && !is_ours[leaf.value]) continue;
    const Tensor data = leaves[leaf.value] ? leaves[leaf.value].Clone() : leaf.data;
    leaf = {trained[leaf.value] ? LeafKind::kParameter : LeafKind::kConstant, leaf.value,
            data.dtype(), data.shape(), data};
  }
  return graph;
}

std::optional<NonFinite> FindNonFinite(Graph replay, const NamedTensors& batch,
                                       int64_t memory_limit) {
  const std::vector<ValueId> weights = replay.LeavesOf(LeafKind::kParameter);
  Stabilise(replay, weights);  // As training does.
  const size_t losses = replay.losses.size();
  const std::vector<ValueId> gradients = AppendGradients(replay, SeedsFor(replay.losses), weights);
  const std::vector<ValueId> outputs = Joined(replay.losses, gradients);
  const Trial trial(std::move(replay), outputs, weights, memory_limit);
  const Graph& graph = trial.graph();
  const std::vector<Tensor> results = trial.On(batch);
  const auto bad = std::ranges::find_if_not(results, AllFinite);
  if (bad == results.end()) return std::nullopt;

  const size_t index = bad - results.begin();
  const bool nan = std::ranges::any_of(bad->ToDoubles(), [](double x) { return std::isnan(x); });
  NonFinite found{
      absl::StrCat(index < losses ? "the loss " : "the gradient of ",
                   Quoted(graph.NameOf(index < losses ? outputs[index] : weights[index - losses])),
                   nan ? " is NaN" : " is infinite")};
  for (const auto& [name, array] : batch) {
    if (!AllFinite(array)) found.data = name;
  }
  return found;
}

}  // namespace flatgrad::runtime
