// Which values a request is about: those that the user names, or else the graph's defaults.
// Internal; a bad choice is refused (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// The values that `patterns` name (value_names.h), or without any the graph's outputs.
std::vector<ValueId> ChooseOutputs(const Graph& graph, absl::Span<const std::string> patterns);

// The same, or else the stored loss, or else the graph's only output.
std::vector<ValueId> ChooseLosses(const Graph& graph, absl::Span<const std::string> patterns);

// A loss's dtype is known only once it has run, and has given `result`.
void RequireFloatLoss(const Graph& graph, ValueId loss, const Tensor& result);

// The float parameters that match `train`, or all if it is empty, less those that match `freeze`.
// In a model with an adapter, `train` names what trains as well as that.
std::vector<ValueId> ChooseTrainable(const Graph& graph, absl::Span<const std::string> train,
                                     absl::Span<const std::string> freeze);

// Makes parameters of the constants that `train` names, so that they are saved with the weights and
// train again the next time.
void KeepTrainable(Graph& graph, absl::Span<const std::string> train);

// Keeps the floats among `wrt`, which `patterns` found, and refuses any other value that a pattern
// names exactly. With null for `inputs`, a value of no declared dtype passes as a float.
std::vector<ValueId> KeepFloats(const Graph& graph, absl::Span<const ValueId> wrt,
                                absl::Span<const std::string> patterns, const NamedTensors* inputs,
                                const Evaluator& evaluator);

}  // namespace flatgrad::runtime
