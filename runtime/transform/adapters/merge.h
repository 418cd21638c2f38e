// Takes a model's adapter off again. Internal; a failure is refused (refusal.h).
#pragma once

#include "graph/adapter.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// The graph must have an adapter. After each of these it has none, and its own weights train again.

// Drops the updates.
void RemoveAdapter(Graph& graph);

// Leaves the updates as nodes like any others.
void ForgetAdapter(Graph& graph);

// Adds the updates to the weights. It refuses quantised weights, in which rounding would lose most
// of an update, and weights that serve elsewhere too. If `beside` is not null, the updates of such
// products go there instead, and the graph is right only together with them.
void MergeAdapter(Graph& graph, const Evaluator& evaluator,
                  std::vector<SideUpdate>* beside = nullptr);

// Only refuses, as that would, and leaves the adapter on.
void RequireMergeable(const Graph& graph, bool may_stay_beside);

// The value that an adapter's record names, which a damaged file might lack.
ValueId ValueOfAdapter(const Graph& graph, const std::string& name);

}  // namespace flatgrad::runtime
