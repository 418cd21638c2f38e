// The inputs that a model of text takes beside its tokens, such as positions and empty caches, for
// a data set that lacks them. Internal; a misfit is refused (refusal.h).
#pragma once

#include "graph/graph.h"
#include "runtime/train/data/samples.h"

namespace flatgrad::runtime {

// Adds those of `inputs` that follow from the tokens (text_feed.h): to `samples` if they have a row
// for each sample, and else to `whole`.
void AddTokenInputs(const Graph& graph, absl::Span<const Leaf* const> inputs, NamedSamples& samples,
                    NamedTensors& whole);

}  // namespace flatgrad::runtime
