// Training whose loop is the caller's. Internal; one thread at a time. A failure is refused
// (refusal.h), and changes nothing.
#pragma once

#include "runtime/train/loop/outside_gradients.h"
#include "runtime/train/records/run_rate.h"

namespace flatgrad::runtime {

class OwnLoop {
 public:
  // It goes on from `checkpoint`, of a run or of another such loop, unless that is null. The model
  // must then be the checkpoint's, but for the weights that have trained.
  OwnLoop(Graph model, TrainOptions options, const Checkpoint* checkpoint);
  OwnLoop(const OwnLoop&) = delete;
  OwnLoop& operator=(const OwnLoop&) = delete;

  // Each of these two ends a step once TrainOptions::accumulate of them have come.
  double Step(const NamedTensors& batch, const StepSettings& settings);  // Gives the batch's loss.
  void Apply(const NamedTensors& gradients, const StepSettings& settings);

  void EndEpoch(std::optional<double> validation_loss);

  const RunPlace& place() const { return place_; }
  bool has_begun() const { return place_.now.step > 0 || learner_.gathered().batches > 0; }
  Warnings TakeWarnings() { return std::exchange(warnings_, {}); }

  Snapshot TakeSnapshot() {
    return learner_.TakeSnapshot(place_.now.step, std::ssize(place_.epochs));
  }
  // It shares tensors that later steps overwrite.
  Checkpoint ToCheckpoint();

 private:
  RunRate RateFor(double measured) const;
  Learner::Turn TurnFor(const StepSettings& settings, const RunRate& rate) const;
  void Count(Learner::Turn turn);

  const TrainOptions options_;
  const std::shared_ptr<const Graph> model_;
  const StoredTraining setup_;
  Warnings warnings_;
  Learner learner_;
  std::optional<OutsideGradients> outside_;
  RunPlace place_;
  // For a pretrained model, from the first batch that comes without a rate; or 0 for the set-up's.
  std::optional<double> measured_rate_;
  RunRate rate_;
};

}  // namespace flatgrad::runtime
