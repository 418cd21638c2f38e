// Reads a classifier's predictions from its scores. Internal.
#pragma once

#include "absl/functional/function_ref.h"
#include "runtime/transform/heads/classifier.h"

namespace flatgrad::runtime {

// Whether a prediction counts, by the array of Classifier::weights or Regression::weights, if any.
inline bool Counts(const Tensor& weights, int64_t prediction) {
  return !weights || prediction >= weights.size() || weights.DoubleAt(prediction) != 0;
}

// Calls `take` for each prediction whose label counts, with the place of its first score. Classes
// lie along axis 1, and the first of equal scores wins. The types must be ones that the loss has
// accepted.
void ForEachPrediction(
    const Classifier& classifier, const Tensor& scores, const Tensor& labels, const Tensor& weights,
    absl::FunctionRef<void(int64_t first, int64_t label, int64_t predicted)> take);

}  // namespace flatgrad::runtime
