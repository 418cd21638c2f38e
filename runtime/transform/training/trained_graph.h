// A model with what training has made of it. Internal.
#pragma once
#include "graph/stored_training.h"

namespace flatgrad::runtime {

// All that steps change.
struct TrainedState {
  NamedTensors weights;  // With the batch norms' statistics, under the model's names.
  std::map<std::string, NamedTensors, std::less<>> optimizer;  // As StoredTraining::state.
  // How many steps each weight has taken, if any. Empty while all of `weights` have taken every
  // one.
  std::map<std::string, int64_t, std::less<>> steps;
};

// `model` with the weights of `state`, in its own dtypes, after so many steps and epochs of
// `setup`. A stored set-up goes on from there, or starts afresh if `state` has no optimizer's state
// to go with the weights, as `with_optimizer` tells. It may share the state's tensors. Refuses
// (refusal.h) weights that are not finite.
Graph TrainedGraph(Graph model, const StoredTraining& setup, const TrainedState& state,
                   int64_t steps, int64_t epochs, bool with_optimizer = true);

// A copy that later steps leave alone.
NamedTensors Cloned(NamedTensors tensors);

}  // namespace flatgrad::runtime
