// A model in training, which takes whatever it is given to learn from: the samples of a data set,
// batches of any shapes, or gradients. Internal; one thread at a time. A failure is refused
// (refusal.h), and changes nothing.
//
// It makes a Trainer or an Updater for each kind of work as that first comes, and hands the tensors
// from one to the next without a copy.
#pragma once

#include <set>

#include "runtime/train/step/trainer.h"
#include "runtime/train/step/updater.h"

namespace flatgrad::runtime {

// The gradients of a step whose batches have not all come yet.
struct Gathered {
  NamedTensors sums;  // Of each batch's gradients times its weight.
  int64_t batches = 0;
  int64_t samples = 0;  // 0 if the gradients came from outside.
  double weight = 0;    // What the sums are to be divided by.
  double loss = 0;      // The batches' losses, summed in the same way.
  Metrics terms;        // Likewise. No checkpoint holds them.
};

// What a batch, or a whole step, came to.
struct Lesson {
  double loss = 0;
  int64_t samples = 0;
  bool has_loss = true;  // See Trainer::had_loss.
  Metrics terms;         // See Trainer::Terms.
};

// A model with a copy of the present weights and, if it stores a set-up, of the optimizer's state.
struct Snapshot {
  Graph graph;
  NamedTensors trained;  // Those weights.
};

class Learner {
 public:
  // The step that a call ends, by its number from 1 and its rate.
  struct Turn {
    int64_t step = 0;
    double rate = 0;
    bool updates = true;  // Otherwise the call only gathers gradients for it.
  };

  // `setup` is from ChooseOptimizer. The other arguments must outlive this.
  Learner(const Graph& model, StoredTraining setup, const TrainOptions& options,
          Warnings& warnings);

  // The trainer for the samples of `data`, which is the same in all calls, with the present state.
  Trainer& TrainerOf(const Dataset& data);
  // The same for one batch.
  Trainer& TrainerOf(const NamedTensors& arrays) { return TrainerFor(Check(arrays)); }

  // These return the batch's own loss. Several batches weigh as ForwardPass::count says, and
  // several sets of gradients alike. A weight with no gradient takes no step.
  Lesson Learn(const NamedTensors& arrays, Turn turn);
  void Apply(const NamedTensors& gradients, Turn turn);
  // Ends a step with what is gathered, and gives the loss of all its batches.
  Lesson Finish(Turn turn);

  // Adds a batch's score in inference mode, and returns its number of samples. `first` counts those
  // before it.
  int64_t Score(const NamedTensors& arrays, int64_t first, ScoreSums& scores);

  // It shares tensors that later steps overwrite. It lacks the weights that no work has reached.
  const TrainedState& State();
  const Gathered& gathered() const { return gathered_; }
  Snapshot TakeSnapshot(int64_t steps, int64_t epochs);
  // Copies both. Their tensors must have the shapes of the model's.
  void Restore(const TrainedState& state, const Gathered& gathered = {});

 private:
  Batch Check(const NamedTensors& arrays);
  Trainer& TrainerFor(const Batch& batch);
  std::unique_ptr<Trainer> MakeTrainer(const Batch& batch);
  void HandTo(Trainer* trainer);
  double LearnByGradients(Trainer& trainer, const Batch& batch, Turn turn);
  Updater& UpdaterFor(const NamedTensors& gradients);
  void Gather(const NamedTensors& gradients, const Gathered& added, Turn turn, double scale);
  void CountStepsApart(Turn turn);
  void Update(const NamedTensors& gradients, double scale, Turn turn);

  const Graph& model_;
  const StoredTraining setup_;
  const TrainOptions& options_;
  TrainOptions batch_options_;  // For the trainers of whole batches.
  Warnings& warnings_;
  std::set<std::string> warned_;

  std::optional<BatchChecker> checker_;
  bool runs_in_parts_ = false;  // See RunsInParts.
  // Whether some batch has had several samples, and each has had as many in all its arrays.
  std::optional<bool> lines_up_;

  std::unique_ptr<Trainer> of_dataset_;
  std::unique_ptr<Trainer> as_given_;
  // For other sizes than the model's fixed batch, by the types of a sample, which their passes
  // bake. One that only runs in parts serves all types, under "".
  std::map<std::string, std::unique_ptr<Trainer>> cutting_;
  std::map<std::vector<std::string>, std::unique_ptr<Updater>> updaters_;

  Trainer* holder_ = nullptr;   // Its tensors are newer than those of `state_`.
  bool trains_others_ = false;  // It was handed a state with other weights than its own.
  TrainedState state_;
  Gathered gathered_;
};

}  // namespace flatgrad::runtime
