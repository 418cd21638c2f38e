// A model as it runs in training, up to its loss. Internal; a misfit is refused (refusal.h).
#pragma once

#include <optional>
#include <vector>

#include "runtime/transform/batches/part_loss.h"
#include "runtime/transform/heads/loss_terms.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/values/variables.h"

namespace flatgrad::runtime {

struct PassOptions {
  // Names or globs, as for choose_values.h.
  std::vector<std::string> losses;
  std::vector<std::string> train;
  std::vector<std::string> freeze;

  std::optional<bool> training_mode;  // See Trains.
  int64_t batch = 0;
  bool wants_parts = false;  // A step has several batches, or several processes share one.
  // The data is one batch that the model takes as it is, and neither it nor any other will be cut.
  bool as_given = false;
  bool saves_memory = false;  // It may run in parts for that alone.
};

// Leaves keep the model's names. Inputs take any batch, samples first, in any dtype, and 16-bit
// weights are float32.
struct ForwardPass {
  std::vector<ValueId> losses;  // Of all the samples that run at once, padding included.
  Graph inference;
  Graph training;                    // It has all of the values of `inference`, under the same ids.
  std::vector<ValueId> weights;      // The chosen parameters that the losses depend on.
  std::vector<Update> statistics;    // Of batch norms in `training`.
  std::vector<ValueId> batch_norms;  // See Modes::BatchNorms.
  std::vector<LossTerm> terms;       // One for each loss.
  std::optional<Classifier> classifier;  // If the loss is one cross-entropy.
  // What a batch weighs beside others: PooledLoss::AppendCount, or else the number of terms in a
  // loss that is one mean, or else that of the samples. A batch for which it is 0 has no loss.
  ValueId count = kNoValue;
  bool adds_up = false;  // The loss is a sum over the samples, and no mean.

  std::optional<PartLoss> parts;  // Unless a step's samples all run at once.
  int64_t slice_size = 0;         // Not 0 if the model runs only at its own batch size.
  bool ties_samples = false;      // Its loss then has a value only for so many samples together.
  // If not "", the input whose length tells how many samples run at once. See RunsInParts.
  std::string tokens;
  int64_t tokens_at_once = 0;
  PartInputs inputs;
};

// Whether the model is a language model with an adapter. Most of its step's memory is then what the
// backward pass needs of each token, so its batches are best run a few samples at a time.
bool RunsInParts(const Graph& model, absl::Span<const ValueId> losses);

// Every parameter must have values.
ForwardPass PrepareForwardPass(const Graph& model, const PassOptions& options,
                               const SampleSource& data, const Evaluator& evaluator,
                               Warnings* warnings);

}  // namespace flatgrad::runtime
