// Explains a step that gave a NaN or an infinity, and lets it be replayed. Internal.
#pragma once

#include <optional>
#include <string>

#include "runtime/transform/training/forward_pass.h"

namespace flatgrad::runtime {

bool AllFinite(const Tensor& tensor);  // True for integers.

// The training pass as a model of its own, with the weights and random keys of `leaves`. Its
// parameters are the trained ones, and its inputs the data's.
Graph ReplayGraph(const ForwardPass& pass, const LeafTensors& leaves);

struct NonFinite {
  std::string what;  // `the loss "l" is NaN`
  std::string data;  // The name of an array of the batch that is not finite, if any.
};

// Runs a graph from ReplayGraph, and finds a loss or else a gradient that is not finite.
std::optional<NonFinite> FindNonFinite(Graph replay, const NamedTensors& batch,
                                       int64_t memory_limit);

}  // namespace flatgrad::runtime
