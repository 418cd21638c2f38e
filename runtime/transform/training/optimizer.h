// The optimizers, as nodes that follow a graph's gradients. Internal; bad settings are refused
// (refusal.h).
#pragma once

#include <string>
#include <vector>
#include "graph/stored_training.h"
#include "runtime/transform/values/variables.h"

namespace flatgrad::runtime {

std::vector<std::string> OptimizerNames();

// The one that these settings choose: by default Adam, and "momentum" for SGD with a momentum.
std::string OptimizerOf(const OptimizerSettings& settings);

// The same settings, with no state and no steps done.
StoredTraining Restarted(StoredTraining stored);

// The stored set-up, overridden by `given`. It has an optimizer and a rate. What belongs to a
// stored optimizer other than the chosen one is dropped. The rate is 0 only if all `rates` are,
// since those follow it in proportion.
StoredTraining ChooseOptimizer(const std::optional<StoredTraining>& stored,
                               const OptimizerSettings& given);

// How many of the set-up's steps have updated this parameter, which has `size` elements.
int64_t StepsOf(const StoredTraining& setup, const std::string& parameter, int64_t size);

// For each of the graph's values, the number of the glob that finds it, or else `otherwise`. The
// first glob counts, unless a later one finds only a part of what that one does.
std::vector<double> ValuesByGlob(const Graph& graph, absl::Span<const GlobValue> globs,
                                 double otherwise);

// "nesterov, rate 0.005, momentum 0.9"
std::string Describe(const OptimizerSettings& settings);

struct OptimizerStep {
  struct State {
    std::string name;
    std::string parameter;
    ValueId variable;  // A new constant.
  };

  ValueId rate;                // An input: a float64 scalar.
  std::vector<ValueId> steps;  // Inputs: int64 scalars that count from 1. See Counting.
  std::vector<State> states;
  std::vector<Update> updates;  // Of the weights and of the states.
  // Scalars. If all of `update_sums` are finite then so are the updates, and sums cost nothing in
  // memory traffic. Clipping could hide a bad gradient, so `clipped_sums` must be finite as well.
  std::vector<ValueId> update_sums;
  std::vector<ValueId> clipped_sums;
};

struct Clipping {
  double value = 0;  // If not 0, bounds each element of the gradients,
  double norm = 0;   // and then the 2-norm of all of them together.
};

enum class Counting : uint8_t {
  kTogether,  // All weights take every step, and one input counts those.
  kApart,     // Each weight has an input of its own.
};

// Appends clipping, regularisation and the update. `weights` are parameters with values.
OptimizerStep AppendOptimizer(Graph& graph, const StoredTraining& setup, const Clipping& clipping,
                              absl::Span<const ValueId> weights, std::vector<ValueId> gradients,
                              Counting counting = Counting::kTogether);

// Adds a constant of zeros for each of the leaves `like`, named after it.
std::vector<ValueId> AppendZerosLike(Graph& graph, absl::Span<const ValueId> like,
                                     absl::string_view suffix);

}  // namespace flatgrad::runtime
