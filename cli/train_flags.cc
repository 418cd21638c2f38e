#include "cli/train_flags.h"

#include <limits>

#include "cli/request_flags.h"
#include "runtime/transform/training/optimizer.h"

namespace flatgrad::cli {
namespace {

constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
constexpr double kLargest = 1e30;

}  // namespace

void TrainFlags::Declare(Flags& flags) {
  flags.Group("Steps");
  flags.Integer("--epochs", 1, kMost, options_.epochs, "Passes over the data (default: 1)");
  flags.Integer(
      "--batch", 1, kMost, batch_,
      "Samples in a batch, over all ranks (default: 32, or 8 to 32 for a pretrained model)");
  flags.Integer("--accumulate", 1, kMost, options_.accumulate, "Batches in a step (default: 1)");
  flags.Switch("--no-shuffle", keep_order_, "Keep the samples in their order");
  flags.Switch("--training-mode", training_mode_,
               "Dropout and batch norm train (default unless the model is imported)");
  flags.Switch("--no-training-mode", inference_mode_, "They act as in inference");
  flags.Excludes("--training-mode", "--no-training-mode");
  DeclareLoopLimit(flags, options_.max_iterations);
  flags.Size("--memory-limit", options_.memory_limit,
             "Bound a step's tensors, as 512M or 2G, by recomputing what does not fit");
  DeclareOptimizer(flags);
  DeclareRecords(flags);
}

void TrainFlags::DeclareOptimizer(Flags& flags) {
  OptimizerSettings& settings = options_.optimizer;
  flags.Group("Optimizer (defaults: the model's stored set-up, or else PyTorch's)");
  flags.Choice("--optimizer", runtime::OptimizerNames(), settings.name,
               "How weights follow their gradients (default: adam)");
  flags.Number("--lr", 0, kLargest, settings.rate,
               "The learning rate (0.001 for adam, 0.01 for sgd; measured for a pretrained model)");
  flags.Number("--momentum", 0, 1, settings.momentum, "Of sgd (0), momentum and nesterov (0.9)");
  flags.Number("--beta1", 0, 1, settings.beta1, "The decay of the gradient's average (0.9)");
  flags.Number("--beta2", 0, 1, settings.beta2,
               "That of its square's (0.999 for adam, 0.99 for rmsprop)");
  flags.Number("--epsilon", 0, kLargest, settings.epsilon, "Added to the divisor (1e-8 for adam)");
  flags.Number("--weight-decay", 0, kLargest, settings.weight_decay,
               "As in PyTorch: decoupled for adamw (0.01), else as --l2");
  flags.Number("--l1", 0, kLargest, settings.l1, "Add X * sign(w) to each gradient");
  flags.Number("--l2", 0, kLargest, settings.l2, "Add X * w to each gradient");
  flags.Number("--clip-value", 0, kLargest, clip_value_, "Bound each element of the gradients");
  flags.Number("--clip-norm", 0, kLargest, clip_norm_, "Bound the norm of all gradients together");
  flags.Group("Schedule");
  flags.Integer("--warmup", 0, kMost, warmup_steps_, "Steps over which the rate first rises");
  flags.Choice("--schedule", {"constant", "step", "cosine"}, settings.schedule.kind,
               "How it then falls");
  flags.Integer("--decay-steps", 1, kMost, decay_steps_,
                "The length of a stair (default: an epoch) or of the cosine (the run)");
  flags.Integer("--decay-epochs", 1, kMost, decay_epochs_,
                "The same in epochs, with one rate for each");
  flags.Number("--decay-factor", 0, kLargest, settings.schedule.factor,
               "The part of the rate left after a stair (0.1) or the cosine (0)");
  flags.Excludes("--decay-steps", "--decay-epochs");
  for (const char* name : {"--decay-steps", "--decay-epochs", "--decay-factor"})
    flags.Needs(name, "--schedule");
}

void TrainFlags::DeclareRecords(Flags& flags) {
  flags.Group("Validation");
  flags.Number("--validation-split", 0, 1, validation_split_,
               "Hold out this part of the data, in place of --validate");
  flags.Integer("--patience", 1, kMost, options_.patience,
                "Stop after N epochs without a new best");
  flags.Switch("--keep-best", options_.keep_best, "Save the best epoch's weights, not the last's");
  flags.Choice("--best-by", {"loss", "accuracy"}, best_by_,
               "What makes an epoch the best (default: loss)");
  flags.Group("Records");
  flags.Text("--metrics", "FILE", options_.metrics, "JSON Lines, one for each epoch");
  flags.Text("--report", "FILE", options_.report, "An HTML page that plots the losses");
  flags.Text("--checkpoint", "PATH", options_.checkpoint,
             "Save after each epoch and on a signal to stop; resume if it exists");
  flags.Integer("--checkpoint-steps", 1, kMost, options_.checkpoint_steps,
                "Also save every N steps");
  flags.Number("--checkpoint-seconds", 0, kLargest, checkpoint_seconds_,
               "Also save every X seconds");
  flags.Needs("--checkpoint-steps", "--checkpoint");
  flags.Needs("--checkpoint-seconds", "--checkpoint");
}

TrainOptions TrainFlags::Options() const {
  TrainOptions options = options_;
  options.batch_is_default = batch_ == 0;
  if (batch_ > 0) options.batch = batch_;
  options.shuffle = !keep_order_;
  if (training_mode_ || inference_mode_) options.training_mode = training_mode_;
  if (warmup_steps_ >= 0) options.optimizer.warmup_steps = warmup_steps_;
  if (decay_steps_ + decay_epochs_ > 0)
    options.optimizer.schedule.period = decay_steps_ + decay_epochs_;
  options.optimizer.schedule.counts_epochs = decay_epochs_ > 0;
  options.clip_value = clip_value_.value_or(0);
  options.clip_norm = clip_norm_.value_or(0);
  options.validation_split = validation_split_.value_or(0);
  options.best_by_accuracy = best_by_ == "accuracy";
  options.checkpoint_seconds = checkpoint_seconds_.value_or(0);
  return options;
}

}  // namespace flatgrad::cli
