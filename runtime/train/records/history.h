// What a run has measured. Internal.
#pragma once

#include <string>
#include <vector>

#include "runtime/train/options.h"

namespace flatgrad::runtime {

// The steps' losses in bounded memory: each point sums `stride` steps, and the last one perhaps
// fewer.
struct LossCurve {
  std::vector<double> sums;
  int64_t stride = 1;

  void Add(int64_t step, double loss);  // Steps count from 1, and none is left out.
};

// The first epoch that no other beats, from 1; 0 if none has a score that is finite.
int64_t BestEpoch(absl::Span<const TrainProgress> epochs, bool by_accuracy);

// The first epoch after which `patience` of them have brought no new best, or else 0.
int64_t EndOfPatience(absl::Span<const TrainProgress> epochs, bool by_accuracy, int64_t patience);

}  // namespace flatgrad::runtime
