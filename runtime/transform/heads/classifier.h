// Finds the predictions and the labels in a loss, so that a metric can compare them. Internal.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace flatgrad::runtime {

// The operands of a cross-entropy.
struct Classifier {
  ValueId scores;
  ValueId labels;                   // Class numbers, or else of the scores' shape.
  std::optional<double> threshold;  // If each score is a yes or no of its own, above this for yes.
  std::optional<int64_t> ignored;   // A label that counts for nothing.
  ValueId weights = kNoValue;       // One for each prediction, which does not count if that is 0.
};

// The operands of a loss that is the mean of a function of each error. They have one shape.
struct Regression {
  ValueId predictions;
  ValueId targets;
  ValueId weights = kNoValue;  // As above.
};

// Nothing unless `loss` is a squared error, or an attached L1 or Huber loss.
std::optional<Regression> FindRegression(const Graph& graph, ValueId loss);

// Nothing unless `losses` is one cross-entropy.
std::optional<Classifier> FindClassifier(const Graph& graph, absl::Span<const ValueId> losses);

}  // namespace flatgrad::runtime
