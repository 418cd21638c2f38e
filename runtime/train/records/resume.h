// Decides whether a checkpoint, or another peer, belongs to this run. Internal; a misfit is refused
// (refusal.h).
#pragma once

#include "runtime/train/data/dataset.h"
#include "runtime/train/records/records.h"

namespace flatgrad::runtime {

// What makes a run this one and no other. It reads all of `data`, from before any split, and of
// `validation`, which may be null.
RunFacts IdentityOf(const Graph& model, const Dataset& data, const Dataset* validation,
                    const TrainOptions& options, const std::string& optimizer);

// What may change while a run still has steps to take.
RunFacts SettingsOf(const TrainOptions& options, const OptimizerSettings& optimizer);

void RequirePeersAgree(Peers& peers, const RunFacts& facts, const TrainOptions& options);

void RequireSameRun(const Checkpoint& checkpoint, const RunFacts& identity);

// Refuses a checkpoint that cannot lead to what `options` ask for, or that is finished and would
// only pass for it. `facts` are of both kinds, and `state` is that of the run's trainer. Settings
// that have changed, but leave it usable, add to `warnings`.
void RequireResumable(const Checkpoint& checkpoint, const TrainOptions& options,
                      const RunFacts& facts, const TrainedState& state, Warnings* warnings);

}  // namespace flatgrad::runtime
