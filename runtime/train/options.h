// All that steers a training run, and all that it tells. See docs/training.md.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "graph/stored_training.h"
#include "runtime/compile/backend.h"

namespace flatgrad {

class Peers;  // peers.h
namespace runtime {
struct Snapshot;  // learner.h
}

// A run as it is about to start.
struct TrainStart {
  std::string optimizer;  // With its settings, in words.
  int64_t weights = 0;    // Elements of the trained parameters.
  int64_t samples = 0;    // Less those that are held out. 0 if the data comes as whole batches.
  int64_t validation_samples = 0;
  int64_t slice_size = 0;     // Not 0 if the model runs only on this many samples at a time.
  int64_t resumed_steps = 0;  // Those that the checkpoint had done.
  int64_t batch = 0;
  std::string fine_tuning;  // What the run has chosen for a pretrained model, in words, or "".
  std::function<runtime::Snapshot()> snapshot;  // For the later callbacks to call.
};

using Metrics = std::map<std::string, double>;  // See docs/losses.md.

// A run after a step, or after an epoch.
struct TrainProgress {
  int64_t epoch = 0;    // From 1.
  int64_t step = 0;     // Updates since the run's start.
  int64_t samples = 0;  // Done in this epoch.
  double loss = 0;      // The mean of this epoch's losses so far, weighted by their samples.
  double rate = 0;      // Of the last step.
  double seconds = 0;   // Spent on this epoch.
  // Only after an epoch, and with data to validate on.
  std::optional<double> validation_loss;
  std::optional<double> accuracy;  // From 0 to 1, where the loss is a cross-entropy.
  double step_loss = 0;            // The last step's own.
  std::optional<double> part;  // How much of this epoch is done, from 0 to 1, if its end is known.
  Metrics metrics;             // Of each loss, if there are several.
};

struct TrainOptions {
  // Names or globs. The defaults are the stored loss or only output, and all float parameters.
  std::vector<std::string> losses;
  std::vector<std::string> train;
  std::vector<std::string> freeze;

  int64_t epochs = 1;
  int64_t batch = 32;      // Over all peers. An epoch's last batch may be shorter.
  int64_t accumulate = 1;  // Batches to a step, which then acts as one batch of them all.
  bool shuffle = true;
  uint64_t seed = 0;  // Of initializers, the samples' order, the split and random ops.

  OptimizerSettings optimizer;
  bool batch_is_default = false;  // The run may then choose another, as it may an unset rate.
  double clip_value = 0;          // If not 0, bounds each element of the gradients,
  double clip_norm = 0;           // and then the 2-norm of all of them together.

  // Whether dropout drops, and batch norm uses and tracks each batch's statistics. If unset, a node
  // that names its mode keeps it, and the others train unless the model is imported.
  std::optional<bool> training_mode;

  double validation_split = 0;    // The part of the data to hold out, if no other is given.
  int64_t patience = 0;           // If not 0, stops after so many epochs without a new best.
  bool keep_best = false;         // The result has the best epoch's weights, and not the last's.
  bool best_by_accuracy = false;  // Otherwise the lowest validation loss is the best.

  // A checkpoint is kept after each epoch and on a stop,
  int64_t checkpoint_steps = 0;   // and every so many steps
  double checkpoint_seconds = 0;  // or seconds, unless these are 0.

  int64_t memory_limit = 0;    // If not 0, bounds the bytes of all of a step's tensors.
  int64_t max_iterations = 0;  // If not 0, a step fails when one of the graph's loops takes more.

  const runtime::Backend* backend = &runtime::HostBackend();

  Attrs kept;  // Whatever the caller wants its checkpoints to hold.

  // The processes that share each batch. All give the same graph, data and options, and get the
  // same result.
  Peers* peers = nullptr;

  // Any thread or signal handler may set it, and the run then stops between two steps.
  const std::atomic<bool>* cancelled = nullptr;

  // Each may be empty, and is called on the caller's thread. Returning false stops the run.
  std::function<void(const std::string&)> on_warning;
  std::function<void(const TrainStart&)> on_start;
  std::function<bool(const TrainProgress&)> on_step;
  std::function<bool(const TrainProgress&)> on_epoch;
  // Called before the error for a loss, gradient or update that is not finite. `graph` has that
  // step's weights, modes and random keys, and `batch` feeds it.
  std::function<void(const Graph& graph, const NamedTensors& batch)> on_non_finite;
  // Called before any other error that comes after some steps, and also if the batch held a NaN,
  // with the model as those steps left it.
  std::function<void(const Graph& graph)> on_abandoned;
};

// For one call of a loop that is the caller's.
struct StepSettings {
  std::optional<double> rate;   // In place of the schedule's.
  std::optional<bool> updates;  // Whether it ends a step, whatever TrainOptions::accumulate says.
};

enum class TrainEnd : uint8_t {
  kFinished,
  kOutOfPatience,
  kStopped,   // By `cancelled` or a callback. The checkpoint, if any, goes on from here.
  kDiverged,  // A step was not finite, and the result is the best epoch's.
  kCutShort,  // By a fault that left the weights sound, such as the loss of the data.
};

struct TrainOutcome {
  Graph graph;  // As it was given, with the new weights and batch-norm statistics.
  TrainEnd end = TrainEnd::kFinished;
  int64_t steps = 0;
  std::vector<TrainProgress> epochs;  // Those from before a checkpoint too.
  int64_t best_epoch = 0;             // 0 without validation.
  absl::Status failure;               // The cause of kDiverged or kCutShort.
};

}  // namespace flatgrad
