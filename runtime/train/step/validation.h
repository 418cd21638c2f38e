// Scores a trainer's weights on held-out data. Internal; a failed run is refused (refusal.h).
#pragma once

#include <optional>

#include "runtime/train/step/learner.h"

namespace flatgrad::runtime {

class Validation {
 public:
  // `training` is the data set that the learner trains on, or null if it gets whole batches. All
  // but the held-out samples must outlive this.
  Validation(const Graph& model, RunData held_out, const Dataset* training,
             const TrainOptions& options)
      : model_(model), batches_(held_out.batches), training_(training), options_(options) {
    if (held_out.samples != nullptr) data_ = *held_out.samples;
  }

  // As Trainer::Evaluate. A NaN in one sample would give all epochs the same score, so the first
  // loss that is not finite has a data set's such samples left out from then on. That adds to
  // `warnings`.
  std::optional<Evaluation> Score(Learner& learner, int64_t epoch, Warnings& warnings);

 private:
  std::optional<Evaluation> ScoreOnce(Learner& learner, int64_t epoch) const;
  std::optional<NamedTensors> BatchOfSamples(int64_t index) const;
  bool LeaveOutBadSamples(Warnings& warnings);

  const Graph& model_;
  std::optional<Dataset> data_;
  BatchSource* batches_;
  const Dataset* training_;
  const TrainOptions& options_;
  bool is_searched_ = false;
};

}  // namespace flatgrad::runtime
