// Reads a classifier's predictions from its scores. Internal.
#pragma once

#include "absl/functional/function_ref.h"
#include "runtime/transform/heads/classifier.h"

namespace flatgrad::runtime {

// Calls `take` for each prediction whose label counts, with the place of its first score. Classes
// lie along axis 1, and the first of equal scores wins. The types must be ones that the loss has
// accepted.
void ForEachPrediction(
    const Classifier& classifier, const Tensor& scores, const Tensor& labels,
    absl::FunctionRef<void(int64_t first, int64_t label, int64_t predicted)> take);

}  // namespace flatgrad::runtime
