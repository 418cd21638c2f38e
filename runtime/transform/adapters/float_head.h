// A quantised last layer can neither be replaced nor train, unless it first gets floats. Internal;
// a failure is refused (refusal.h).
#pragma once

#include "runtime/transform/adapters/layers.h"

namespace flatgrad::runtime {

// Gives each quantised last product that is `wanted` the parameter MODULE.weight, with the numbers
// that its codes stand for. The graph then no longer fits the file that it was read from.
void GiveHeadsFloats(Graph& graph, const Evaluator& evaluator,
                     absl::FunctionRef<bool(const Layer&)> wanted);

}  // namespace flatgrad::runtime
