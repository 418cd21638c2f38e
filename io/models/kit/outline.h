// Copies a piece of a graph into a graph of its own, as branches and loops need for their
// functions.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "graph/graph.h"

namespace flatgrad::importers {

// In the values of the whole graph, which is in dependency order.
struct Piece {
  ValueIds inputs;
  ValueIds outputs;
  std::vector<Leaf> leaves;  // Those that it holds itself.
  std::vector<int> nodes;    // In order.
};

// Finds the piece's nodes: those that compute its outputs from its inputs through values that are
// `inside`, which no leaf is. Returns the other values that it reads, depth first. The caller makes
// each of those an input or a leaf.
ValueIds Gather(const Graph& graph, const std::vector<int>& producers,
                absl::FunctionRef<bool(ValueId)> inside, Piece& piece);

// Values keep their names. Refuses a piece that reads a value which it lacks.
Graph Extract(const Graph& graph, const Piece& piece);

}  // namespace flatgrad::importers
