#include "runtime/train/step/lessons.h"

#include <numeric>

#include "base/about.h"
#include "base/memory.h"
#include "runtime/train/data/order.h"

namespace flatgrad::runtime {
namespace {

class SampleLessons final : public Lessons {
 public:
  SampleLessons(const Dataset& data, Learner& learner, const TrainOptions& options)
      : data_(data), learner_(learner), options_(options), order_(data.size()) {}

  std::optional<int64_t> StepsLeft(const EpochPlace& place) const override {
    return DivideRoundingUp(data_.size() - place.samples, step_samples());
  }

  bool IsOver(const EpochPlace& place) const override { return place.samples >= data_.size(); }

  std::optional<Lesson> Step(const EpochPlace& place, Learner::Turn turn) override {
    if (std::exchange(ordered_epoch_, place.epoch) != place.epoch) {
      std::iota(order_.begin(), order_.end(), 0);
      if (options_.shuffle) {
        Shuffle(options_.seed, place.epoch, absl::MakeSpan(order_));
        GroupByLength(data_, options_.batch, options_.seed, place.epoch, absl::MakeSpan(order_));
      }
    }
    const IntSpan samples = IntSpan(order_).subspan(place.samples, step_samples());
    const IntSpan next = IntSpan(order_).subspan(place.samples + samples.size(), step_samples());
    Trainer& trainer = learner_.TrainerOf(data_);
    const double loss = trainer.Step(turn.step, turn.rate, samples, next);
    return Lesson{loss, std::ssize(samples), trainer.had_loss(), trainer.Terms()};
  }

 private:
  int64_t step_samples() const { return options_.batch * options_.accumulate; }

  const Dataset& data_;
  Learner& learner_;
  const TrainOptions& options_;
  std::vector<int64_t> order_;
  int64_t ordered_epoch_ = 0;
};

class BatchLessons final : public Lessons {
 public:
  BatchLessons(BatchSource& batches, Learner& learner, const TrainOptions& options)
      : batches_(batches), learner_(learner), accumulate_(options.accumulate) {}

  std::optional<int64_t> StepsLeft(const EpochPlace& place) const override {
    const std::optional<int64_t> count = batches_.count();
    if (!count) return std::nullopt;
    return std::max<int64_t>(DivideRoundingUp(*count, accumulate_) - place.steps, 0);
  }

  bool IsOver(const EpochPlace& place) const override { return place.epoch == ended_epoch_; }

  std::optional<Lesson> Step(const EpochPlace& place, Learner::Turn turn) override {
    turn.updates = accumulate_ == 1;
    for (int64_t taken = 0; taken < accumulate_; ++taken) {
      const int64_t index = place.steps * accumulate_ + taken;
      const std::optional<NamedTensors> batch = batches_.At(place.epoch, index);
      Require(batch || index > 0, "the data has no batch for epoch ", place.epoch, ".");
      if (!batch) {
        ended_epoch_ = place.epoch;
        if (taken == 0) return std::nullopt;
        break;
      }
      Lesson lesson =
          Locating([&] { return absl::StrCat("batch ", index + 1, " of epoch ", place.epoch); },
                   [&] { return learner_.Learn(*batch, turn); });
      if (turn.updates) return lesson;
    }
    return learner_.Finish(turn);
  }

 private:
  BatchSource& batches_;
  Learner& learner_;
  const int64_t accumulate_;
  int64_t ended_epoch_ = 0;
};

}  // namespace

std::unique_ptr<Lessons> Lessons::Of(RunData data, Learner& learner, const TrainOptions& options) {
  if (data.samples != nullptr)
    return std::make_unique<SampleLessons>(*data.samples, learner, options);
  return std::make_unique<BatchLessons>(*data.batches, learner, options);
}

}  // namespace flatgrad::runtime
