// A model with what training has made of it. Internal.
#pragma once

#include "runtime/train/step/trainer.h"

namespace flatgrad::runtime {

// `model` with the weights of `state`, in its own dtypes, after so many steps and epochs of
// `setup`. A stored set-up goes on from there, or starts afresh if `state` has no optimizer's state
// to go with the weights, as `with_optimizer` tells. It may share the state's tensors. Refuses
// (refusal.h) weights that are not finite.
Graph TrainedGraph(Graph model, const StoredTraining& setup, const TrainerState& state,
                   int64_t steps, int64_t epochs, bool with_optimizer = true);

// A copy that later steps leave alone.
NamedTensors Cloned(NamedTensors tensors);

}  // namespace flatgrad::runtime
