// The models that training hands out while it goes on. Internal.
#pragma once

#include "api/cpp/model_state.h"
#include "flatgrad/training.h"
#include "runtime/train/step/learner.h"

namespace flatgrad::api {

// Makes models of one learner's snapshots. They share their plans.
class Snapshots {
 public:
  // `start` is the model that the learner began with, and `heritage` is for those that come of it.
  Model Make(runtime::Snapshot snapshot, const ModelState& start, const Heritage& heritage);

 private:
  std::shared_ptr<PreparedCalls> calls_;
  // Plans serve only snapshots that have the same trained weights and the same values.
  std::pair<size_t, int> counts_;
};

// From the arguments of TrainOptions::on_non_finite.
FailedStep MakeFailedStep(Graph graph, const NamedTensors& batch, const Heritage& heritage);

}  // namespace flatgrad::api
