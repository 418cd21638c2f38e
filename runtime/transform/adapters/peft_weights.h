// An adapter as Hugging Face's peft keeps it. Internal; a misfit is refused (refusal.h).
#pragma once

#include "graph/adapter.h"
#include "runtime/transform/values/evaluator.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

// The updates of the graph's adapter, and all else that trains beside it.
PeftAdapter PeftAdapterOf(const Graph& graph);

// Gives the graph this adapter, in the place of any that it has. Every parameter must have values.
// `new_head` is as for LoadWeights.
void LoadPeftAdapter(Graph& graph, const PeftAdapter& given, absl::Span<const ValueId> new_head,
                     const Evaluator& evaluator, Warnings& warnings);

}  // namespace flatgrad::runtime
