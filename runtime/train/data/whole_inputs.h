// Finds the arrays of a data set that must not be cut into samples. Internal; it refuses nothing.
#pragma once

#include <set>

#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// `arrays` are those that `losses` need, for SamplesFirst(graph). An array stays whole if the
// signature says that it has no batch axis, or if the model fixes the size that another leaves to
// the batch, and a trial bears that out. All stay whole if only that makes sense of them, as for
// the nodes and edges of one network; unless the user said so, that adds to `warnings`, if any.
std::set<std::string> FindWholeInputs(const Graph& graph, absl::Span<const ValueId> losses,
                                      const NamedSamples& arrays, const Evaluator& evaluator,
                                      Warnings* warnings);

}  // namespace flatgrad::runtime
