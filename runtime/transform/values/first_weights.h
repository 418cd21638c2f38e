// How many inputs and outputs each of a weight's elements lies between. Internal.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace flatgrad {

struct Fans {
  double in = 1;
  double out = 1;

  bool operator==(const Fans&) const = default;
};

// The last size is `out` and the product of the others `in`. For a vector, both are its length.
Fans FansOfShape(const Shape& shape);

// For each of `weights`, the fans in the first product, convolution or recurrence that takes it,
// also in a function and behind a cast, a transposition or a mask. Without one, those of its shape.
std::vector<Fans> FindFans(const Graph& graph, absl::Span<Leaf* const> weights);

}  // namespace flatgrad
