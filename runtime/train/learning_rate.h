// The learning rate of each step. Internal.
#pragma once

#include "flatgrad/graph/stored_training.h"

namespace flatgrad::runtime {

class LearningRate {
 public:
  // `settings` have a rate. A cosine without a period ends after `steps`, or `epochs`. Refuses
  // (refusal.h) a bad schedule.
  LearningRate(const OptimizerSettings& settings, int64_t steps, int64_t epochs);

  double After(int64_t steps, int64_t epochs) const;  // So many of each are done.

 private:
  enum class Kind : uint8_t { kConstant, kStep, kCosine, kPower, kSigmoid, kTable };

  double Multiplier(double count) const;

  double rate_;
  int64_t warmup_steps_;
  RateSchedule schedule_;
  Kind kind_;
};

}  // namespace flatgrad::runtime
