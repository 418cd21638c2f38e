// Decides whether a checkpoint, or another peer, belongs to this run. Internal; a misfit is refused
// (refusal.h).
#pragma once

#include <optional>

#include "flatgrad/runtime/train/checkpoint.h"

namespace flatgrad::runtime {

// `data` is all of it, before any split.
RunFacts FactsOf(const Graph& model, const Dataset& data, const TrainOptions& options,
                 const OptimizerSettings& optimizer);

void RequirePeersAgree(Peers& peers, const RunFacts& facts, const TrainOptions& options);

// The checkpoint at rank 0's path, if there is a file. Settings that have changed since, but leave
// it usable, add to `warnings`.
std::optional<Checkpoint> FindCheckpoint(const TrainOptions& options, const RunFacts& facts,
                                         const TrainerState& state, Warnings* warnings);

}  // namespace flatgrad::runtime
