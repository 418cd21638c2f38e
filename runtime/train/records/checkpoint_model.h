// A checkpoint as a model. Internal; a damaged one is refused (refusal.h).
#pragma once

#include "runtime/train/records/records.h"

namespace flatgrad::runtime {

// The model with the checkpoint's latest weights, as a run that ended there would give it. A
// checkpoint that holds no model gives a graph of those weights alone.
Graph ModelIn(const Checkpoint& checkpoint);

// Refuses unless each of the checkpoint's tensors is for one of the model's, and has a type that
// training gives that. Then the model gets the checkpoint's weights.
void TakeWeights(const Checkpoint& checkpoint, Graph& model);

// Its subjects, such as "steps", each with some words.
std::vector<std::pair<std::string, std::string>> Describe(const Checkpoint& checkpoint);

}  // namespace flatgrad::runtime
