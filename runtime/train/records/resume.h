// Decides whether a checkpoint, or another peer, belongs to this run. Internal; a misfit is refused
// (refusal.h).
#pragma once

#include "runtime/train/data/batches.h"
#include "runtime/train/records/records.h"

namespace flatgrad::runtime {

// What makes a run this one and no other. It reads all samples of `data`, from before any split,
// and of `validation`. Whole batches are taken on trust.
RunFacts IdentityOf(const Graph& model, RunData data, RunData validation,
                    const TrainOptions& options, const std::string& optimizer);

// What may change while a run still has steps to take.
RunFacts SettingsOf(const TrainOptions& options, const OptimizerSettings& optimizer);

void RequirePeersAgree(Peers& peers, const RunFacts& facts, const TrainOptions& options);

void RequireSameRun(const Checkpoint& checkpoint, const RunFacts& identity);

// `state` is that of the run's trainer.
void RequireSameTensors(const Checkpoint& checkpoint, const TrainedState& state);

// Refuses a checkpoint that cannot lead to what `options` ask for, or that is finished and would
// only pass for it. `facts` are of both kinds. Settings that have changed, but leave it usable, add
// to `warnings`.
void RequireResumable(const Checkpoint& checkpoint, const TrainOptions& options,
                      const RunFacts& facts, Warnings* warnings);

}  // namespace flatgrad::runtime
