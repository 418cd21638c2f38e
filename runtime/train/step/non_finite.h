// Explains a step that gave a NaN or an infinity. Internal.
#pragma once

#include <optional>
#include <string>
#include "graph/graph.h"

namespace flatgrad::runtime {

struct NonFinite {
  std::string what;  // `the loss "l" is NaN`
  std::string data;  // The name of an array of the batch that is not finite, if any.
};

// Runs a graph from ReplayGraph, and finds a loss or else a gradient that is not finite.
std::optional<NonFinite> FindNonFinite(Graph replay, const NamedTensors& batch,
                                       int64_t memory_limit);

}  // namespace flatgrad::runtime
