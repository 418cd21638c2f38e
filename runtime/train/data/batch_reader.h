// A dataset's batches, read ahead of their use. Internal; samples that can no longer be read are
// refused (refusal.h) with DATA_LOSS.
#pragma once

#include "base/threads.h"
#include "runtime/train/data/dataset.h"

namespace flatgrad::runtime {

// Reads one batch after another, each while the one before it is in use. That work runs in the
// caller's oneTBB arena. For one thread at a time; once warm, data in memory allocates nothing.
class BatchReader {
 public:
  // With a device, that work includes the copy to it.
  explicit BatchReader(const Dataset& data, const Device* device = nullptr);

  // The given samples of every array. Each tensor keeps its address in the map, and its elements
  // until the next call. `next` is a hint: the samples that the next call will ask for. A failure
  // to read those is refused only if it does.
  const NamedTensors& Read(IntSpan samples, IntSpan next = {});

 private:
  struct Column {
    std::shared_ptr<const Samples> array;
    Tensor* shown;
    Tensor present;  // These two grow to the largest batch, and change places.
    Tensor ahead;
  };

  const Device* device_;
  NamedTensors batch_;
  std::vector<Column> columns_;
  bool reads_ahead_ = false;
  std::vector<int64_t> ahead_;  // The samples that `task_` reads; emptied if that fails.
  BackgroundTask task_;         // Last, so that it ends before what it reads.
};

}  // namespace flatgrad::runtime
