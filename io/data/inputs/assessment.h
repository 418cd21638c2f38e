// How well a model does on labelled data. Internal; bad data is refused (refusal.h). Link
// flatgrad_data.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/train/data/dataset.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// Of one column of a regression's labels, in its own units.
struct RegressionErrors {
  std::string target;
  double mean_absolute = 0;
  double root_mean_squared = 0;
  double largest = 0;
  double explained = 0;  // The part of the labels' variance (R squared). NaN if they have none.
};

struct Assessment {
  int64_t samples = 0;
  double loss = 0;
  std::optional<double> perplexity;  // Of a language model.
  // Of a classifier. The counts go by the true class and then the predicted one, and none is 0.
  std::vector<std::string> classes;
  std::map<std::pair<int64_t, int64_t>, int64_t> confusion;
  std::vector<RegressionErrors> errors;
};

// Runs the model once on all of `data`, a batch at a time. A loss that is a mean or a sum is that
// of all samples together, and any other is the mean of the batches' losses.
Assessment Assess(const Graph& graph, absl::Span<const ValueId> losses, const Dataset& data,
                  const Evaluator& evaluator);

}  // namespace flatgrad::runtime
