// Scores a trainer's weights on held-out data. Internal; a failed run is refused (refusal.h).
#pragma once

#include <optional>

#include "runtime/train/step/trainer.h"

namespace flatgrad::runtime {

class Validation {
 public:
  explicit Validation(Dataset data) : data_(std::move(data)) {}

  // As Trainer::Evaluate. A NaN in one sample would give all epochs the same score, so the first
  // loss that is not finite has such samples left out from then on. That adds to `warnings`.
  std::optional<Evaluation> Score(Trainer& trainer, Warnings& warnings);

 private:
  bool LeaveOutBadSamples(Warnings& warnings);

  Dataset data_;
  bool is_searched_ = false;
};

}  // namespace flatgrad::runtime
