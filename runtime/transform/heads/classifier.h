// How often a model that is trained on a cross-entropy is right. Internal.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace flatgrad::runtime {

struct Tally {
  int64_t right = 0;
  int64_t all = 0;
};

// The operands of a cross-entropy.
struct Classifier {
  ValueId scores;
  ValueId labels;                   // Class numbers, or else of the scores' shape.
  std::optional<double> threshold;  // If each score is a yes or no of its own, above this for yes.
  std::optional<int64_t> ignored;   // A label that counts for nothing.
  int64_t outer =
      1;  // The scores' elements, as [outer, batch, rest], have the samples in the middle.

  // Adds the predictions of the first `samples` of a `batch`. Classes lie along axis 1, and the
  // first of equal scores wins. The types must be ones that the loss has accepted.
  void Count(const Tensor& score_values, const Tensor& label_values, int64_t samples, int64_t batch,
             Tally& tally) const;
};

// Nothing unless `losses` is one cross-entropy.
std::optional<Classifier> FindClassifier(const Graph& graph, absl::Span<const ValueId> losses);

}  // namespace flatgrad::runtime
