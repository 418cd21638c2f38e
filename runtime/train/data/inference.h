// Runs a model on all of a dataset, and trains nothing. Internal; a failure is refused (refusal.h).
#pragma once

#include <functional>

#include "runtime/train/data/dataset.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// Evaluator::Prepare for the graph with its patterns recognised, unless the evaluator recalls that.
Evaluator::Trial PrepareRecognised(const Graph& graph, const std::vector<ValueId>& values,
                                   const Evaluator& evaluator);

// Replaces a batch's values by what is to be kept of them.
using Digest = std::function<void(std::vector<Tensor>&)>;

// The values for all samples, which run a batch at a time.
std::vector<Tensor> RunAll(const Graph& graph, const std::vector<ValueId>& values,
                           const Dataset& data, const Evaluator& evaluator,
                           const Digest& digest = {});

}  // namespace flatgrad::runtime
