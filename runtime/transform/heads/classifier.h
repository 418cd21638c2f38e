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

// Null unless `loss` is a language model's, for which it gives the node of the cross-entropy.
const Node* FindNextTokenLoss(const Graph& graph, ValueId loss);
// Whether it is that node's plain mean, whose exponential is the perplexity.
bool GivesPerplexity(const Graph& graph, ValueId loss);

// Nothing unless `losses` is one cross-entropy. Nor is a language model's one, since to compare its
// logits with the labels would be to hold them all.
std::optional<Classifier> FindClassifier(const Graph& graph, absl::Span<const ValueId> losses);

}  // namespace flatgrad::runtime
