// The loop over epochs and batches. Internal.
#pragma once

#include "absl/functional/function_ref.h"
#include "flatgrad/runtime/train/trainer.h"

namespace flatgrad::runtime {

struct FitOptions {
  int64_t epochs = 1;
  int64_t batch = 32;  // An epoch's last batch may be shorter.
  double rate = 0.001;
  bool shuffle = true;
  uint64_t seed = 0;
};

struct Progress {
  int64_t epoch = 0;    // From 1.
  int64_t samples = 0;  // Done in this epoch; all of the data's at its end.
  double loss = 0;      // The mean of this epoch's losses so far, weighted by their batches' sizes.
};

// Calls `report` after every step. It may use the trainer, and an error from it ends the training.
absl::Status Fit(Trainer& trainer, const Dataset& data, const FitOptions& options,
                 absl::FunctionRef<absl::Status(const Progress&)> report);

}  // namespace flatgrad::runtime
