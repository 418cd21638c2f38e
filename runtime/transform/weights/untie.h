// Stores values that a graph computes from its weights, so that they train on their own. Internal;
// a failure is refused (refusal.h).
#pragma once

#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// Each of `values` is its node's only output, and becomes a parameter. So does each of
// `possible_copies` that has the same bits as just one of them, and the two then share their
// elements.
void Untie(Graph& graph, absl::Span<const ValueId> values,
           absl::Span<const ValueId> possible_copies, const Evaluator& evaluator);

}  // namespace flatgrad::runtime
