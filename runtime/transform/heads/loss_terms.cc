#include "runtime/transform/heads/loss_terms.h"

#include <cmath>

#include "runtime/transform/heads/predictions.h"

namespace flatgrad::runtime {

std::vector<ValueId> LossTerm::Operands() const {
  std::vector<ValueId> operands;
  if (classifier) operands = {classifier->scores, classifier->labels, classifier->weights};
  if (regression) operands = {regression->predictions, regression->targets, regression->weights};
  std::erase(operands, kNoValue);
  return operands;
}

void LossTerm::Measure(absl::Span<const Tensor> operands, int64_t samples, int64_t batch,
                       MetricSums& sums) const {
  if (operands.empty()) return;
  const Tensor weights = operands.size() > 2 ? operands[2] : Tensor();
  const int64_t rest = std::max<int64_t>(operands[0].size() / (outer * batch), 1);
  const auto add = [&](int64_t place, double score) {
    if (place / rest % batch >= samples) return;  // Padding.
    sums.total += score;
    ++sums.count;
  };
  if (classifier) {
    return ForEachPrediction(*classifier, operands[0], operands[1], weights,
                             [&](int64_t first, int64_t label, int64_t predicted) {
                               add(first, label == predicted ? 1 : 0);
                             });
  }
  const std::vector<double> predictions = operands[0].ToDoubles();
  const std::vector<double> targets = operands[1].ToDoubles();
  for (int64_t at = 0; at < std::ssize(targets); ++at) {
    if (Counts(weights, at)) add(at, std::abs(predictions[at] - targets[at]));
  }
}

std::vector<LossTerm> FindLossTerms(const Graph& graph, absl::Span<const ValueId> losses) {
  std::vector<LossTerm> terms;
  for (const ValueId loss : losses) {
    terms.push_back({graph.NameOf(loss), FindClassifier(graph, {loss}),
                     losses.size() > 1 ? FindRegression(graph, loss) : std::nullopt,
                     FindNextTokenLoss(graph, loss) != nullptr, GivesPerplexity(graph, loss)});
  }
  return terms;
}

}  // namespace flatgrad::runtime
