// Lets a model run on one sample at a time, even if it was exported for batches of another size.
// Internal; a model that cannot is refused (refusal.h).
#pragma once

#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// The inputs that `ends` need and that `arrays` has samples for.
std::vector<ValueId> InputsWithSamples(const Graph& graph, absl::Span<const ValueId> ends,
                                       const NamedTensors& arrays);

// `arrays` with only the given samples of those inputs. Past the last, that one repeats.
NamedTensors WithSamples(const Graph& graph, absl::Span<const ValueId> inputs, NamedTensors arrays,
                         int64_t first, int64_t count);

// Declares any count of samples for those inputs, and takes a fixed count out of the nodes that
// `ends` need. The changed nodes must give a sample of `arrays` what it had in a whole batch.
void FitToLoneSamples(Graph& graph, absl::Span<const ValueId> ends, const NamedTensors& arrays,
                      const Evaluator& evaluator);

}  // namespace flatgrad::runtime
