// Cuts a step's samples into the parts that run at once: a share for each process, and slices of
// that for a model with a fixed batch or with long texts. Internal; it may refuse (refusal.h).
#pragma once

#include <vector>

#include "runtime/train/data/dataset.h"
#include "runtime/train/options.h"
#include "runtime/transform/training/forward_pass.h"

namespace flatgrad::runtime {

// Samples that run at once, by their places among those of a step.
struct BatchPart {
  int64_t first;
  int64_t count;
  bool present = true;  // Otherwise it counts for nothing, and only keeps the peers in step.
};

// Its results go into vectors that the caller keeps, so that a warm step allocates nothing.
class BatchCutter {
 public:
  // Both must outlive this.
  BatchCutter(const ForwardPass& pass, const TrainOptions& options)
      : pass_(pass), options_(options) {}

  // If not 0, the only batch for which the model's loss has a value.
  int64_t only_batch() const { return pass_.ties_samples ? pass_.slice_size : 0; }
  // Refuses a step of so many samples if its batches would have another size than that.
  void CheckStep(int64_t samples) const;

  // The parts that the process `rank` runs of `samples`, which lie in `data`. With `stands_in`, a
  // process that has no share of a batch still gets a part, which is not present.
  void CutShare(const Dataset& data, IntSpan samples, int rank, bool stands_in,
                std::vector<BatchPart>& parts) const;
  // All of one batch, in as many slices as the model needs.
  void CutBatch(int64_t samples, std::vector<BatchPart>& parts) const;

  // A part's samples, filled up to the model's fixed batch if it has one. They may lie in `rows`.
  IntSpan Padded(const Dataset& data, IntSpan samples, std::vector<int64_t>& rows) const;

 private:
  int64_t MostAtOnce(const Dataset& data, IntSpan samples) const;

  const ForwardPass& pass_;
  const TrainOptions& options_;
};

}  // namespace flatgrad::runtime
