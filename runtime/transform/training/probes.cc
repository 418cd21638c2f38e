#include "runtime/transform/training/probes.h"

#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/recognise/recognise.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {

FirstStep::FirstStep(const ForwardPass& pass)
    : graph(pass.inference), rate(AppendInput(graph, "rate")) {
  Recognise(graph, pass.losses, pass.weights);
  const std::vector<ValueId> gradients =
      AppendGradients(graph, SeedsFor(pass.losses), pass.weights);
  for (size_t index = 0; index < gradients.size(); ++index) {
    const ValueId magnitude = graph.Append("abs", {gradients[index]}, "magnitude");
    slopes.push_back(graph.Append("reduce_sum", {magnitude}, "slope"));
    const ValueId sign = graph.Append("sign", {gradients[index]}, "sign");
    stepped.push_back(graph.Append("sgd_step", {pass.weights[index], sign, rate}, "stepped"));
  }
}

std::optional<Head> FindHead(const ForwardPass& pass, const SampleSource& data) {
  const Graph& graph = pass.inference;
  const Walk walk(graph);
  const std::vector<bool> sampled = SampledValues(graph, data.first_sample());
  std::vector<bool> reached = Marked(graph, pass.losses);
  Head head;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!ProducesAny(*node, reached) || walk.MadeBy(node->outputs[0], {OpKind::kSizes})) continue;
    if (walk.MadeBy(node->outputs[0], {"matmul", "gemm", "conv"}) != nullptr) {
      if (head.features != kNoValue || !sampled[node->inputs[0]] || sampled[node->inputs[1]]) {
        return std::nullopt;
      }
      head.features = node->inputs[0];
      head.is_conv = walk.MadeBy(node->outputs[0], {"conv"}) != nullptr;
    }
    for (const ValueId input : node->inputs) {
      if (input != kNoValue && input != head.features) reached[input] = true;
    }
  }
  if (head.features == kNoValue || walk.IndexOf(head.features) < 0) return std::nullopt;
  const std::vector<bool> in_body = graph.Ancestors({head.features});
  const auto stored = [&](ValueId weight) -> const Tensor& { return walk.LeafOf(weight)->data; };
  for (const ValueId weight : pass.weights) {
    if (!reached[weight]) continue;
    if (in_body[weight]) return std::nullopt;
    head.weights.push_back(weight);
    if (head.matrix == kNoValue || stored(weight).size() > stored(head.matrix).size())
      head.matrix = weight;
  }
  if (head.matrix == kNoValue || stored(head.matrix).rank() < 2) return std::nullopt;
  return head;
}

Graph CutAt(const ForwardPass& pass, const Head& head, const TensorType& features) {
  Graph graph = pass.inference;
  const int producer = graph.Producers()[head.features];
  std::ranges::replace(graph.nodes[producer].outputs, head.features, graph.AddUnique("unused"));
  Shape shape = features.shape;
  shape[0] = pass.slice_size > 0 ? pass.slice_size : kAnySize;
  graph.leaves.push_back({LeafKind::kInput, head.features, features.dtype, shape});
  for (const auto& [name, tensor] : pass.inputs.Feed(graph, {}, 0, features.shape[0])) {
    const ValueId value = graph.Find(name);
    *graph.FindLeaf(value) = {LeafKind::kConstant, value, tensor.dtype(), tensor.shape(), tensor};
  }
  return graph;
}

}  // namespace flatgrad::runtime
