// Expands a graph's nodes in order. Internal.
#pragma once

#include <vector>

#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {

// Expands the nodes that produce a `needed` value, given `values` for the leaves, and returns the
// `outputs`. It tells `before` the index of each node as it comes to it, and the tracer, if that
// asks, which values are still to be read.
ops::Exprs ExpandNodes(const Vocabulary& vocabulary, const Graph& graph,
                       const std::vector<bool>& needed, absl::Span<const ValueId> outputs,
                       ops::Tracer& tracer, std::vector<ops::Expr> values,
                       absl::FunctionRef<void(int node)> before);

}  // namespace flatgrad::runtime
