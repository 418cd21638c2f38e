// The learning rate as a run's history decides it, so that a checkpoint needs nothing more.
// Internal; a bad schedule is refused (refusal.h).
#pragma once

#include "runtime/train/records/records.h"
#include "runtime/train/step/learning_rate.h"

namespace flatgrad::runtime {

class RunRate {
 public:
  // What is known of the run's future.
  struct Outlook {
    int64_t epochs = 0;
    int64_t steps_of_an_epoch = 0;
    int64_t steps_left = 0;  // In the epoch under way.
  };

  // `start` has the counts that a stored schedule goes on from. `place` must outlive this.
  RunRate(OptimizerSettings settings, Elapsed start, const RunPlace& place,
          std::optional<Outlook> outlook = std::nullopt);

  // For the step that follows the place, in an epoch that has so many left.
  double Next(int64_t steps_left = 0) const;
  // Comes once the place has a further finished epoch.
  void EndEpoch();

 private:
  Elapsed ElapsedAt(int64_t steps, int64_t epochs, int64_t steps_left) const;
  LearningRate Replayed() const;

  OptimizerSettings settings_;
  Elapsed start_;
  const RunPlace* place_;
  std::optional<Outlook> outlook_;
  LearningRate rate_;
};

}  // namespace flatgrad::runtime
