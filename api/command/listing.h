// Graphs, tensors and counts as text for people to read. Internal.
#pragma once

#include <string>

#include "graph/graph.h"

namespace flatgrad::api {

// One line for each leaf and node, without the graph's functions:
//   grad = input float32[2,3]
//   dy = sum_to(grad) shape=[3]
//   return grad, dy
std::string ListGraph(const Graph& graph);

// The elements in nested brackets. A large tensor shows only the ends of its axes.
std::string ListElements(const Tensor& tensor);

// A name as it is, or in quotes if it holds a space, a comma or a control character.
std::string Printable(absl::string_view name);

std::string WithCommas(int64_t count);  // "1,234,567"

}  // namespace flatgrad::api
