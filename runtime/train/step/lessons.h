// Takes a learner through the steps of a run's epochs. Internal; a failure is refused (refusal.h).
#pragma once

#include <memory>

#include "runtime/train/step/learner.h"

namespace flatgrad::runtime {

// How far an epoch has come.
struct EpochPlace {
  int64_t epoch = 1;
  int64_t steps = 0;
  int64_t samples = 0;
};

class Lessons {
 public:
  // The arguments must outlive the result.
  static std::unique_ptr<Lessons> Of(RunData data, Learner& learner, const TrainOptions& options);

  virtual ~Lessons() = default;

  // The epoch's steps from here on, as far as that is known.
  virtual std::optional<int64_t> StepsLeft(const EpochPlace& place) const = 0;
  // Whether it is certain that none is left.
  virtual bool IsOver(const EpochPlace& place) const = 0;
  // Nothing if it turns out that none is left.
  virtual std::optional<Lesson> Step(const EpochPlace& place, Learner::Turn turn) = 0;
};

}  // namespace flatgrad::runtime
