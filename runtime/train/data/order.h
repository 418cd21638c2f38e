// The order in which a run meets its samples, and those that it holds out. Internal.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace flatgrad {
struct TrainOptions;
}

namespace flatgrad::runtime {

class Dataset;

// Fills `order` with a permutation that depends on the seed, the epoch and its size alone.
void Shuffle(uint64_t seed, int64_t epoch, absl::Span<int64_t> order);

// Rearranges a shuffled `order` so that each run of `batch` samples has little padding, and the
// runs come in a seeded order.
void GroupByLength(const Dataset& data, int64_t batch, uint64_t seed, int64_t epoch,
                   absl::Span<int64_t> order);

// Which samples a run holds out, to validate on.
struct ValidationSplit {
  static ValidationSplit Of(const TrainOptions& options);

  // For each of `count` samples, whether it is held out: a seeded choice, or without shuffling the
  // last ones. Refuses to hold out all.
  std::vector<bool> HeldOut(int64_t count) const;

  double part = 0;
  bool shuffle = true;
  uint64_t seed = 0;
};

}  // namespace flatgrad::runtime
