// Computes some of a graph's values for many items at once, as one node of that graph. Internal.
//
// The nodes' ops join the graph's custom ops, so the graph can run, but no longer be saved or
// differentiated.
#pragma once

#include <functional>
#include <vector>

#include "graph/graph.h"
#include "ops/language/expr.h"

namespace flatgrad::runtime {

// `item` is any value. Inside the map, each row of `stack` takes its place.
struct Mapping {
  ValueId item;
  ValueId stack;
};

// For each of `results`, the stack of what it is for each item. The stacks have one count of rows.
// Items run in as few groups as keep each intermediate value small, also against a `memory_limit`
// that is not 0.
std::vector<ValueId> AppendMap(Graph& graph, absl::Span<const Mapping> mappings,
                               absl::Span<const ValueId> results, int64_t memory_limit);

// A node whose results follow from its operands' shapes in a way that no op states.
std::vector<ValueId> AppendFormula(Graph& graph, const char* name, ValueIds operands,
                                   size_t result_count,
                                   std::function<ops::Exprs(ops::ExprSpan)> formula);

}  // namespace flatgrad::runtime
