#include "runtime/train/records/run_rate.h"

#include "base/refusal.h"

namespace flatgrad::runtime {

RunRate::RunRate(OptimizerSettings settings, Elapsed start, const RunPlace& place,
                 std::optional<Outlook> outlook)
    : settings_(std::move(settings)),
      start_(start),
      place_(&place),
      outlook_(outlook),
      rate_(Replayed()) {}

// The schedule's counts after so many of this run's steps and epochs.
Elapsed RunRate::ElapsedAt(int64_t steps, int64_t epochs, int64_t steps_left) const {
  const int64_t per_epoch = outlook_ ? outlook_->steps_of_an_epoch : 0;
  // A stored run's many steps of a smaller batch must not use up the schedule.
  const int64_t earlier =
      start_.epochs > 0 ? std::min(start_.steps, start_.epochs * per_epoch) : start_.steps;
  return {start_.steps + steps, start_.epochs + epochs,
          earlier + (epochs + 1) * per_epoch - steps_left};
}

LearningRate RunRate::Replayed() const {
  const auto [epochs, per_epoch, left] = outlook_.value_or(Outlook());
  const TrainProgress& now = place_->now;
  std::vector<Elapsed> course = {ElapsedAt(0, 0, per_epoch)};
  for (const TrainProgress& done : place_->epochs) {
    course.push_back(ElapsedAt(done.step, done.epoch, per_epoch));
  }
  course.push_back(ElapsedAt(now.step, now.epoch - 1, left));
  if (now.epoch <= epochs) {
    course.push_back(ElapsedAt(now.step + left, now.epoch, per_epoch));
    course.push_back(
        ElapsedAt(now.step + left + (epochs - now.epoch) * per_epoch, epochs, per_epoch));
  }
  LearningRate rate(settings_, course);
  for (const TrainProgress& done : place_->epochs) rate.Observe(done);
  return rate;
}

double RunRate::Next(int64_t steps_left) const {
  if (!outlook_ && SpansTheRun(settings_.schedule)) {
    Refuse("it is not known after how many steps training will end, so the ",
           settings_.schedule.kind, " schedule needs --decay-steps.");
  }
  return rate_.After(ElapsedAt(place_->now.step, place_->now.epoch - 1, steps_left));
}

void RunRate::EndEpoch() {
  const std::vector<TrainProgress>& epochs = place_->epochs;
  const int64_t before = start_.steps + (epochs.size() > 1 ? epochs.end()[-2].step : 0);
  // With no outlook, only the past tells in which epoch the warm-up ends.
  if (!outlook_ && before < settings_.warmup_steps.value_or(0)) {
    rate_ = Replayed();
  } else {
    rate_.Observe(epochs.back());
  }
}

}  // namespace flatgrad::runtime
