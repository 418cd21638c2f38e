// The learning rate of each step. Internal.
#pragma once

#include <cmath>

#include "runtime/train/options.h"

namespace flatgrad::runtime {

// How much of a schedule has passed, by three measures.
struct Elapsed {
  int64_t steps = 0;
  int64_t epochs = 0;  // Whole ones.
  // The steps that the same samples would have taken at the present batch. A fall over the whole
  // run follows these, so that it keeps its place when the batch changes.
  int64_t paced = 0;
};

class LearningRate {
 public:
  // `settings` have a rate. `course` has points on the run's way, past and future, in order and up
  // to its end; between two of them all steps are of one size. Refuses (refusal.h) a bad schedule.
  LearningRate(const OptimizerSettings& settings, absl::Span<const Elapsed> course);

  double After(const Elapsed& done) const;

  // Takes each finished epoch in turn, from the first. Only a plateau heeds it.
  void Observe(const TrainProgress& epoch);

 private:
  enum class Kind : uint8_t {
    kConstant,
    kStep,
    kCosine,
    kLinear,
    kPlateau,
    kPower,
    kSigmoid,
    kTable
  };

  double Multiplier(double count) const;

  double rate_;
  RateSchedule schedule_;
  Kind kind_;
  int64_t Elapsed::*measure_;  // What the schedule counts,
  Elapsed warmed_up_;          // and from where.

  double best_loss_ = INFINITY;
  int64_t stale_epochs_ = 0;  // Since that loss or the last fall.
  int64_t falls_ = 0;
};

// Whether every rate depends on where the run will end.
bool SpansTheRun(const RateSchedule& schedule);

// Whether a schedule goes on from a stored set-up's counts, as it does unless `given` changes it.
bool ContinuesSchedule(const OptimizerSettings& given);

}  // namespace flatgrad::runtime
