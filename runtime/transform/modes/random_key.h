// The keys that decide what a graph's random nodes draw. Internal.
#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace flatgrad::runtime {

// Whether the node is of a built-in op whose last operand is a key, as the random ops' is.
bool TakesKey(const Graph& graph, const Node& node);

// That operand of such a node, which is kNoValue until it is set.
ValueId KeyOf(const Node& node);
void SetKey(Node& node, ValueId key);

// The 53 of these random bits that a seed or key keeps, since JSON holds no more.
inline int64_t AsSeed(uint64_t bits) { return static_cast<int64_t>(bits >> 11); }

// The value that metadata::kRandomKey names, or kNoValue.
ValueId GraphKey(const Graph& graph);

// Sets the graph's key (metadata::kRandomKey) from `seed`, and gives it to the random nodes that
// have none. Seed 0 leaves the graph as it is. Training has keys of its own in its place.
void SeedRandomNodes(Graph& graph, uint64_t seed);

}  // namespace flatgrad::runtime
