// The optimizers, as nodes that follow a graph's gradients. Internal.
#pragma once

#include <string>
#include <vector>

#include "flatgrad/runtime/train/loop.h"

namespace flatgrad::runtime {

// An op that takes weights, gradient, each state, the rate and perhaps the step, and gives the new
// weights and each new state. A state has its weights' type and starts as zeros.
struct Optimizer {
  const char* name;
  const char* op;
  std::vector<const char*> states;
  bool counts_steps;
  double default_rate;
};

std::vector<std::string> OptimizerNames();
Optimizer FindOptimizer(absl::string_view name);  // Refuses (refusal.h) an unknown one.

struct OptimizerStep {
  ValueId rate;                 // An input: a float64 scalar.
  ValueId step;                 // An input: an int64 scalar that counts from 1.
  std::vector<Update> updates;  // Of the weights and of the states, which are new constants.
};

// `weights` are parameters with values.
OptimizerStep AppendOptimizer(Graph& graph, const Optimizer& optimizer, const Attrs& settings,
                              absl::Span<const ValueId> weights,
                              absl::Span<const ValueId> gradients);

// Adds an input that the trainer itself feeds.
ValueId AppendInput(Graph& graph, absl::string_view name);

// Adds a constant of zeros for each of the leaves `like`, named after it.
std::vector<ValueId> AppendZerosLike(Graph& graph, absl::Span<const ValueId> like,
                                     absl::string_view suffix);

}  // namespace flatgrad::runtime
