// Finds the values that a user names. Internal; a name that finds nothing is refused (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace flatgrad::runtime {

// The values that `patterns` name, each once, in the order asked for. A pattern is an exact name or
// else a shell glob, in which `*` also matches "/". A stored tensor also goes by its names in the
// module that it was exported from.
std::vector<ValueId> FindValues(const Graph& graph, absl::Span<const std::string> patterns);

// The same among the parameters. A pattern that matches none of them may name constants of floats.
std::vector<ValueId> FindParameters(const Graph& graph, absl::Span<const std::string> patterns);

// For each value, its leaf or null. It holds until the graph's leaves change.
std::vector<const Leaf*> IndexLeaves(const Graph& graph);

// For each value, whether it is among `values`.
std::vector<bool> Marked(const Graph& graph, absl::Span<const ValueId> values);

std::vector<ValueId> AllValues(const Graph& graph);

// `values` in their order, without repeats.
std::vector<ValueId> Distinct(absl::Span<const ValueId> values);

std::vector<std::string> NamesOf(const Graph& graph, absl::Span<const ValueId> values);

}  // namespace flatgrad::runtime
