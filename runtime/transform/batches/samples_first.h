// Batches have their samples on the first axis. This adapts a model whose signature has them on
// another, as a time-major recurrence does. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::runtime {

inline constexpr char kAxisAdvice[] =
    "Samples lie along the first axis, unless the model or --batch-axis names another, or none.";

// The graph with inputs that take their samples first, and keep their names.
Graph SamplesFirst(Graph graph);

// The arrays for that graph, from those for `graph` itself. One that needs no change is shared.
NamedTensors SamplesFirst(const Graph& graph, NamedTensors arrays);

// The array with only these `places` along the axis. They go round past the last, and an axis that
// is empty gives zeros.
Tensor TakeAlong(const Tensor& array, int64_t axis, IntSpan places);

// The size that `inputs` declare for their batch axis, or kAnySize. Those that `arrays` does not
// feed, or feeds with a scalar, do not count.
int64_t FixedBatchOf(const Graph& graph, absl::Span<const Leaf* const> inputs,
                     const NamedTensors& arrays);

// `wanted`, with underscores added until no value has that name.
std::string UnusedName(const Graph& graph, std::string wanted);

// Hands the leaf's name to a new value. Returns a node that makes the old value from that, for the
// caller to put first.
Node PutAfter(Graph& graph, Leaf& leaf, const std::string& op, Attrs attrs);

}  // namespace flatgrad::runtime
