// A dataset's batches, read ahead of their use. Internal; samples that can no longer be read are
// refused (refusal.h) with DATA_LOSS.
#pragma once

#include <memory>

#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// Reads one batch after another, each while the one before it is in use. That work runs in the
// caller's oneTBB arena. For one thread at a time; once warm, data in memory allocates nothing.
class BatchReader {
 public:
  explicit BatchReader(const Dataset& data);
  ~BatchReader();

  // The given samples of every array. Each tensor keeps its address in the map, and its elements
  // until the next call. `next` is a hint: the samples that the next call will ask for. A failure
  // to read those is refused only if it does.
  const NamedTensors& Read(IntSpan samples, IntSpan next = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flatgrad::runtime
