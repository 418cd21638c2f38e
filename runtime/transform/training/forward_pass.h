// A model as the trainer runs it, up to its loss. Internal; a misfit is refused (refusal.h).
#pragma once

#include <optional>
#include <vector>

#include "runtime/train/options.h"
#include "runtime/transform/batches/part_loss.h"
#include "runtime/transform/heads/classifier.h"
#include "runtime/transform/modes/modes.h"

namespace flatgrad::runtime {

// Leaves keep the model's names. Inputs take any batch, samples first, in any dtype, and 16-bit
// weights are float32.
struct ForwardPass {
  std::vector<ValueId> losses;  // Of all the samples that run at once, padding included.
  Graph inference;
  Graph training;                    // It has all of the values of `inference`, under the same ids.
  std::vector<ValueId> weights;      // The chosen parameters that the losses depend on.
  std::vector<Update> statistics;    // Of batch norms in `training`.
  std::vector<ValueId> batch_norms;  // See Modes::BatchNorms.
  std::optional<Classifier> classifier;
  // See PooledLoss::AppendCount. A batch for which that is 0 has no loss.
  ValueId count = kNoValue;

  std::optional<PartLoss> parts;  // Unless a step's samples all run at once.
  int64_t slice_size = 0;         // Not 0 if the model runs only at its own batch size.
  bool ties_samples = false;      // Its loss then has a value only for so many samples together.
  PartInputs inputs;
};

// Every parameter must have values. `data` is used only here, for trials.
ForwardPass PrepareForwardPass(const Graph& model, const TrainOptions& options, const Dataset& data,
                               Warnings* warnings);

}  // namespace flatgrad::runtime
