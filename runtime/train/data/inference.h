// Runs a model on all of a dataset, and trains nothing. Internal; a failure is refused (refusal.h).
#pragma once

#include "runtime/train/data/dataset.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// The values for all samples, which run a batch at a time.
std::vector<Tensor> RunAll(const Graph& graph, std::vector<ValueId> values, const Dataset& data,
                           const Evaluator& evaluator);

}  // namespace flatgrad::runtime
