// The losses that add up to a model's, each with the metric that suits it: a classifier's accuracy,
// or the mean size of a regression's errors. Internal.
#pragma once

#include "runtime/transform/heads/classifier.h"

namespace flatgrad::runtime {

// A metric is the quotient of these, once all batches have added to them.
struct MetricSums {
  double total = 0;
  double count = 0;
};

struct LossTerm {
  // What its metric reads: nothing, or predictions, labels and perhaps weights.
  std::vector<ValueId> Operands() const;
  // Adds the first `samples` of a `batch`, from the arrays of those.
  void Measure(absl::Span<const Tensor> operands, int64_t samples, int64_t batch,
               MetricSums& sums) const;

  std::string name;
  std::optional<Classifier> classifier;
  std::optional<Regression> regression;
  bool predicts_tokens = false;  // It is a next-token loss.
  bool gives_perplexity = false;
  // The predictions' elements, as [outer, batch, rest], have the samples in the middle.
  int64_t outer = 1;
};

// One for each of `losses`. A regression that is alone gets no metric, since its loss says as much.
std::vector<LossTerm> FindLossTerms(const Graph& graph, absl::Span<const ValueId> losses);

}  // namespace flatgrad::runtime
