#include "flatgrad/runtime/train/part_loss.h"

#include <algorithm>
#include <cmath>

#include "flatgrad/runtime/train/trial.h"
#include "flatgrad/runtime/walk.h"

namespace flatgrad::runtime {
namespace {

// Of the loss. A 16-bit loss has only three digits; the wrong rules are off by far more.
constexpr double kTolerance = 1e-2;

ValueId SumOf(Graph& graph, ValueId value) {
  return graph.Append("reduce_sum", {value}, "loss/sum");
}

// A mean whose divisor depends on the data.
std::optional<PartLoss> AppendWeightedMean(Graph& graph, ValueId loss,
                                           absl::Span<const ValueId> weights) {
  const Walk walk(graph);
  loss = walk.Skip(loss, {"identity"});
  if (const Node* node = walk.MadeBy(loss, {"divide"})) {
    const ValueIds operands = node->inputs;
    const std::vector<bool> needed = graph.Ancestors({operands[1]});
    if (std::ranges::any_of(weights, [&](ValueId weight) { return needed[weight]; })) return {};
    return PartLoss{SumOf(graph, operands[0]), SumOf(graph, operands[1])};
  }
  const Node* found = walk.MadeBy(loss, {"softmax_cross_entropy", "nll_loss"});
  if (found == nullptr || AttrOr(*found, "reduction", "mean").AsString() != "mean" ||
      (OperandOf(*found, 2) == kNoValue && found->attrs.Find("ignore_index") == nullptr)) {
    return {};
  }
  Node node = *found;
  node.attrs.Set("reduction", "sum");
  const ValueId total = graph.Append(node.op, node.inputs, "loss/total", node.attrs);
  graph.nodes.back().name = node.name;
  // Where each sample's loss is 1, their weighted sum is the divisor.
  const ValueId ones = graph.Append("ones_like", {node.inputs[0]}, "loss/ones");
  node.inputs[0] = graph.Append("neg", {ones}, "loss/ones");
  return PartLoss{total, graph.Append("nll_loss", node.inputs, "loss/count", node.attrs)};
}

}  // namespace

PartLoss AppendPartLoss(Graph& graph, absl::Span<const ValueId> losses, ValueId samples,
                        absl::Span<const ValueId> weights, const Dataset& data,
                        Warnings* warnings) {
  std::vector<PartLoss> rules;  // The first that fits is taken.
  if (losses.size() == 1) {
    if (const auto mean = AppendWeightedMean(graph, losses[0], weights)) rules.push_back(*mean);
  }
  const bool looks_summed = Walk(graph).MadeBy(losses[0], {"reduce_sum"}) != nullptr;
  ValueIds sums;
  for (const ValueId loss : losses) sums.push_back(SumOf(graph, loss));
  const ValueId loss = graph.Append("mergeadd", sums, "loss/whole");
  rules.push_back({graph.Append("multiply", {loss, samples}, "loss/total"), samples});
  rules.insert(rules.end() - (looks_summed ? 1 : 0), {loss, samples, /*summed=*/true});

  std::vector<ValueId> outputs;
  for (const PartLoss& rule : rules) outputs.insert(outputs.end(), {rule.total, rule.count});
  outputs.push_back(loss);
  const Trial trial(graph, std::move(outputs), weights);
  const NamedTensors batch = data.Spread(5);
  const auto run_on = [&](int64_t first, int64_t count) {
    NamedTensors part = PartOf(batch, first, count);
    part[graph.NameOf(samples)] = Tensor::Scalar(kFloat64, static_cast<double>(count));
    return trial.On(part);
  };
  const double whole = run_on(0, 5).back().DoubleAt(0);
  const std::vector<Tensor> first = run_on(0, 2);
  const std::vector<Tensor> second = run_on(2, 3);
  const auto both = [&](size_t index) {
    return first[index].DoubleAt(0) + second[index].DoubleAt(0);
  };
  std::vector<double> errors;
  for (size_t index = 0; index < rules.size(); ++index) {
    const double joined = both(2 * index) / (rules[index].summed ? 1 : both(2 * index + 1));
    errors.push_back(std::abs(joined - whole));
    // A loss that is not finite tells nothing, and is the first step's to report.
    if (!std::isfinite(whole) || errors.back() <= kTolerance * std::abs(whole)) return rules[index];
  }
  const PartLoss nearest = rules[std::ranges::min_element(errors) - errors.begin()];
  warnings->push_back(absl::StrCat(
      "the loss is neither a mean nor a sum over the samples, so a batch in parts trains "
      "otherwise than a whole one. The parts' gradients are ",
      nearest.summed ? "summed." : "averaged."));
  return nearest;
}

}  // namespace flatgrad::runtime
