// Lets a run that flatgrad 1.0 began go on as it began, though files are read differently since.
// Internal; a checkpoint that cannot is refused (refusal.h).
#pragma once
#include "runtime/train/records/records.h"

namespace flatgrad::runtime {

// In the facts of such a run's later checkpoints.
inline constexpr char kBegunBy[] = "begun by release";

bool BeganInFirstRelease(const Checkpoint& checkpoint);

// Gives `model` the first weights that 1.0 drew, and has `options` train the tensors that it did.
// One that the reader has split since goes on from its trained values in each of its copies.
void AdaptToFirstRelease(Checkpoint& checkpoint, Graph& model, TrainOptions& options);

// Of a checkpoint that 1.0 itself wrote, drops the checksums that the reading of `model` and its
// data may have changed, with a warning if any differs from those of `identity`.
void ExcuseFirstRelease(Checkpoint& checkpoint, const Graph& model, const RunFacts& identity,
                        Warnings& warnings);

}  // namespace flatgrad::runtime
