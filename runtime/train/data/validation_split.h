// Which samples a run holds out, to validate on. Internal.
#pragma once

#include <cstdint>
#include <vector>

namespace flatgrad {
struct TrainOptions;
}

namespace flatgrad::runtime {

struct ValidationSplit {
  static ValidationSplit Of(const TrainOptions& options);

  // For each of `count` samples, whether it is held out: a seeded choice, or without shuffling the
  // last ones. Refuses (refusal.h) to hold out all.
  std::vector<bool> HeldOut(int64_t count) const;

  double part = 0;
  bool shuffle = true;
  uint64_t seed = 0;
};

}  // namespace flatgrad::runtime
