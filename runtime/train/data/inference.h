// Runs a model on all of a dataset, and trains nothing. Internal; a failure is refused (refusal.h).
#pragma once

#include <functional>

#include "runtime/train/data/dataset.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// Replaces a batch's values by what is to be kept of them.
using Digest = std::function<void(std::vector<Tensor>&)>;

// The values for all samples, which run a batch at a time.
std::vector<Tensor> RunAll(const Graph& graph, std::vector<ValueId> values, const Dataset& data,
                           const Evaluator& evaluator, const Digest& digest = {});

}  // namespace flatgrad::runtime
