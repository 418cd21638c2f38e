// Training: a whole run, or one step at a time. The model that it starts from does not change, and
// other threads may go on using it.
#pragma once

#include "flatgrad/model.h"

namespace flatgrad {

// A run after a step, or after an epoch.
struct Progress {
  bool epoch_done = false;
  int64_t epoch = 0;    // From 1.
  int64_t step = 0;     // Since the run's start.
  int64_t samples = 0;  // Done in this epoch.
  double loss = 0;      // The mean over those.
  double lr = 0;        // The last step's learning rate.
  double seconds = 0;   // Spent on this epoch.
  // Only after an epoch, and with data to validate on.
  std::optional<double> validation_loss;
  std::optional<double> accuracy;  // From 0 to 1, where the loss is a cross-entropy.
  double step_loss = 0;            // The last step's own.
  int64_t epochs = 0;              // How many the run is to have.
  std::optional<double> part;      // How much of this epoch is done, from 0 to 1, if that is known.
  // Gives a model with a copy of the present weights. Once the callback has returned, it fails.
  std::function<absl::StatusOr<Model>()> model;
  // Where there are several losses: each one's mean so far, under its name, and after validation
  // NAME.validation, and NAME.accuracy or NAME.error.
  std::map<std::string, double> metrics;
};

// A step whose loss, gradients or update were not finite. Check(model, batch) names the node.
struct FailedStep {
  Model model;  // With that step's weights, modes and dropout masks.
  Arrays batch;
};

struct TrainResult {
  Model model;
  std::vector<Progress> epochs;
  int64_t best_epoch = 0;  // 0 without validation.
  bool stopped = false;    // By the callback, a cancellation or `failure`.
  std::vector<std::string> warnings;
  std::string settings;  // The optimizer, rate and batch that it used, in words.
  // What ended a run whose weights are still worth having: the loss of its data, or divergence with
  // "keep_best". It is among the warnings too.
  absl::Status failure;
};

// `data` has the samples along its first axes, or is empty if the option "data" has files or
// Batches. `callback` runs on this thread after each step and each epoch, and returns false to
// stop. If it throws, the run stops too, with an error.
//
// A run may end in an error after some steps, as on a label out of range. It then sets
// `*unfinished` to the model as they left it, unless that is null. A step that is not finite sets
// `*failed` likewise.
FLATGRAD_API absl::StatusOr<TrainResult> Train(
    const Model& model, const Arrays& data, const Options& options = {},
    const std::function<bool(const Progress&)>& callback = nullptr,
    std::optional<Model>* unfinished = nullptr, std::optional<FailedStep>* failed = nullptr);

// The same with no model. The option "data" names CSV files or holds a DataFrame, and a small
// perceptron is built to fit its columns.
FLATGRAD_API absl::StatusOr<TrainResult> TrainPerceptron(
    const Options& options, const std::function<bool(const Progress&)>& callback = nullptr,
    std::optional<Model>* unfinished = nullptr, std::optional<FailedStep>* failed = nullptr);

// Holds a model's changing weights and the optimizer's state. Copies are handles to one trainer,
// and calls from several threads take turns.
class FLATGRAD_API Trainer {
 public:
  // With the option "checkpoint" it goes on from that file, which must exist, and has the options
  // that it had unless others are given. `model` is the one that it started from, or Model::Load's
  // of the checkpoint.
  static absl::StatusOr<Trainer> Create(const Model& model, const Options& options = {});
  // The same from the result of SaveToMemory, which is copied.
  static absl::StatusOr<Trainer> CreateFromMemory(const Model& model, absl::string_view checkpoint,
                                                  const Options& options = {});

  Trainer(const Trainer&) = default;
  Trainer& operator=(const Trainer&) = default;

  // Updates the weights, and returns the batch's loss from before that. It takes any batch that the
  // model does. A step that fails changes nothing, and if it was not finite it sets `*failed`.
  //
  // The option "lr" is this step's rate. "update" says whether this call ends a step, in place of
  // the count of the trainer's option "accumulate".
  absl::StatusOr<double> Step(const Arrays& batch, const Options& options = {},
                              std::optional<FailedStep>* failed = nullptr);
  // The same with gradients by the weights' names, as Model::Grad gives them. The model needs no
  // loss, and a weight with no gradient takes no step.
  absl::Status ApplyGradients(const Arrays& gradients, const Options& options = {});
  // For a schedule that counts epochs. A plateau goes by this loss, or else by the steps' own.
  absl::Status EndEpoch(std::optional<double> validation_loss = std::nullopt);

  int64_t steps() const;   // The updates so far, with those from before a checkpoint.
  int64_t epochs() const;  // Those that have ended.
  double lr() const;       // The last step's.

  // A checkpoint with all of the trainer's state. The file is replaced atomically.
  absl::Status Save(const std::string& path) const;
  absl::StatusOr<std::string> SaveToMemory() const;

  // With a copy of the present weights and, if the model stores a set-up, of the optimizer's state.
  absl::StatusOr<Model> model() const;

  // Those that have come up since the last call, as some may in the first step.
  std::vector<std::string> TakeWarnings();

 private:
  class State;
  explicit Trainer(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace flatgrad
