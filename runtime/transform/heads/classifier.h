// Finds the scores and the labels in a loss that is a cross-entropy. Internal.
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
  // The scores' elements, as [outer, batch, rest], have the samples in the middle.
  int64_t outer = 1;
};

// Nothing unless `losses` is one cross-entropy.
std::optional<Classifier> FindClassifier(const Graph& graph, absl::Span<const ValueId> losses);

}  // namespace flatgrad::runtime
