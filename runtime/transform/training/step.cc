#include "runtime/transform/training/step.h"

#include "base/joined.h"
#include "graph/metadata.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/recognise/recognise.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// The nodes that give the values `norms` take their mean and variance from a node of kMomentsOp.
// Each of those depends on the one before it, so that all plans meet them in one order.
void ShareMoments(Graph& graph, absl::Span<const ValueId> norms, ValueId present) {
  ValueId after = present;
  int64_t index = 0;
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (index < std::ssize(norms) && std::ranges::count(node.outputs, norms[index]) > 0) {
      Node moments{
          node.name, kMomentsOp, {node.inputs[0], node.inputs[3], node.inputs[4], present, after},
          {},        node.attrs, node.origin};
      moments.attrs.Set("index", index++);
      for (const char* name : {"/mean", "/variance", "/summed"})
        moments.outputs.push_back(graph.AddUnique(node.name + name));
      moments.outputs.insert(moments.outputs.end(), node.outputs.begin() + 1, node.outputs.end());
      node.inputs[3] = moments.outputs[0];
      node.inputs[4] = moments.outputs[1];
      after = moments.outputs[2];
      node.outputs.resize(1);
      node.attrs.Set("training", false);
      graph.nodes.push_back(std::move(moments));
    }
    graph.nodes.push_back(std::move(node));
  }
}

// An offer follows its gradient's node at once, so that it is sent while the backward pass goes on.
// `fed` is any input.
void InsertOffers(Graph& graph, absl::Span<const ValueId> named, ValueId fed, StepValues& step) {
  const Walk walk(graph);
  std::vector<ValueId> gradients;  // Where the backward pass has them, before they get their names.
  for (const ValueId gradient : named) {
    step.offer_order.push_back(gradients.size());
    gradients.push_back(walk.Skip(gradient, {"identity"}));
    step.totals.push_back(AppendInput(graph, graph.NameOf(gradient) + ".total"));
  }
  const auto place_of = [&](size_t index) { return walk.IndexOf(gradients[index]); };
  std::ranges::stable_sort(step.offer_order, {}, place_of);
  auto next = step.offer_order.begin();
  int place = 0;
  for (Node& node : std::exchange(graph.nodes, {})) {
    graph.nodes.push_back(std::move(node));
    for (; next != step.offer_order.end() && place_of(*next) <= place; ++next) {
      const ValueId gradient = gradients[*next];
      step.offers.push_back(graph.Append(
          kOfferOp, {gradient, fed, step.sums.empty() ? kNoValue : step.sums[*next].variable},
          graph.NameOf(gradient) + ".offered", {{"index", static_cast<int64_t>(*next)}}));
    }
    ++place;
  }
}

}  // namespace

StepValues AppendStep(Graph& graph, const ForwardPass& pass, const StoredTraining& setup,
                      const StepOptions& options, Warnings* warnings) {
  StepValues step;
  std::vector<ValueId> losses = pass.parts ? std::vector{pass.parts->loss} : pass.losses;
  const std::vector<ValueId> kept = Joined(Joined(pass.losses, {pass.count}),
                                           pass.parts ? Joined(losses, pass.parts->terms) : losses);
  if (options.shares_moments) {
    step.present = AppendInput(graph, "loss/present");
    ShareMoments(graph, pass.batch_norms, step.present);
    losses = {graph.Append("multiply", {losses[0], step.present}, "loss/counted")};
  }
  Recognise(graph, kept, pass.weights);
  const std::vector<ValueId> own = AppendGradients(graph, SeedsFor(losses), pass.weights, warnings);

  std::vector<ValueId> whole = own;  // Of all parts.
  if (pass.parts && (options.accumulates || pass.slice_size > 0 || !pass.tokens.empty())) {
    whole = AppendZerosLike(graph, pass.weights, ".sum");
    for (size_t index = 0; index < own.size(); ++index) {
      const ValueId sum = whole[index];
      step.sums.push_back(
          {sum, graph.Append("add", {sum, own[index]}, graph.NameOf(sum) + ".next")});
    }
  }
  if (pass.parts && options.has_peers) {
    InsertOffers(graph, own, pass.inputs.samples, step);
    whole = step.totals;
  }
  step.optimizer = AppendOptimizer(graph, setup, options.clipping, pass.weights, whole);
  step.gradients = std::move(whole);
  return step;
}

OutsideStep MakeOutsideStep(Graph& graph, absl::Span<const ValueId> weights,
                            const StoredTraining& setup, const Clipping& clipping) {
  graph.nodes.clear();
  graph.functions.clear();
  const std::vector<bool> is_weight = Marked(graph, weights);
  for (Leaf& leaf : graph.leaves) {
    if (!is_weight[leaf.value] || !IsHalf(*leaf.dtype)) continue;
    leaf.dtype = kFloat32;
    leaf.data = leaf.data.Cast(kFloat32);
  }
  OutsideStep step{.scale = AppendInput(graph, "outside/scale"),
                   .kept = AppendInput(graph, "outside/kept")};
  std::vector<ValueId> scaled;
  for (const ValueId weight : weights) {
    const std::string name = graph.NameOf(weight);
    const auto times = [&](ValueId value, ValueId factor) {
      return graph.Append("multiply",
                          {graph.Append("cast_like", {value, weight}, name + ".cast"),
                           graph.Append("cast_like", {factor, weight}, name + ".factor")},
                          name + ".scaled");
    };
    step.gradients.push_back(AppendInput(graph, name + ".grad"));
    scaled.push_back(times(step.gradients.back(), step.scale));
    const ValueId sum = AppendInput(graph, name + ".sum");
    const ValueId next = graph.Append("add", {times(sum, step.kept), scaled.back()}, name + ".sum");
    step.sums.push_back({sum, next});
    step.checks.push_back(graph.Append("reduce_sum", {next}, name + ".check"));
  }
  step.optimizer = AppendOptimizer(graph, setup, clipping, weights, scaled, Counting::kApart);
  return step;
}

Graph ReplayGraph(const ForwardPass& pass, absl::Span<const Tensor> leaves) {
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

}  // namespace flatgrad::runtime
