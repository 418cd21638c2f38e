// What a run keeps of itself as it goes: its history, for people, and a checkpoint, from which it
// can go on. The run knows nothing of where they lie. Internal; a failure is refused (refusal.h).
#pragma once

#include "absl/functional/function_ref.h"
#include "runtime/train/step/learner.h"

namespace flatgrad::runtime {

// The steps' losses in bounded memory: each point sums `stride` steps, and the last one perhaps
// fewer.
struct LossCurve {
  std::vector<double> sums;
  int64_t stride = 1;

  void Add(int64_t step, double loss);  // Steps count from 1, and none is left out.
};

// The first epoch that no other beats, from 1; 0 if none has a score that is finite.
int64_t BestEpoch(absl::Span<const TrainProgress> epochs, bool by_accuracy);

// The first epoch after which `patience` of them have brought no new best, or else 0.
int64_t EndOfPatience(absl::Span<const TrainProgress> epochs, bool by_accuracy, int64_t patience);

// Words by their subject, such as "seed".
using RunFacts = std::map<std::string, std::string, std::less<>>;

// The subject of a checksum of every sample, which checkpoints of release 1.0 lack.
inline constexpr char kAllData[] = "all data";
inline constexpr char kOptimizerFact[] = "optimizer";
// The subject that only the checkpoints of a caller's own loop have.
inline constexpr char kOfOwnLoop[] = "of one's own loop";

// Shuffling and random ops follow from the seed and these counts, and so have no state of their
// own.
struct RunPlace {
  TrainProgress now{.epoch = 1};  // Of the epoch under way.
  std::vector<TrainProgress> epochs;
  LossCurve curve;

  bool IsAtEndOf(int64_t epoch) const { return epoch == std::ssize(epochs) && now.samples == 0; }
};

struct Checkpoint {
  RunFacts facts;
  RunPlace place;
  TrainedState state;
  NamedTensors best;  // The best epoch's weights, if they are kept.

  // Checkpoints of version 1 lack the rest.
  Gathered gathered;
  // As the run found it. From a file, its parameters among `state.weights` have no values.
  std::shared_ptr<const Graph> model;
  Attrs options;  // TrainOptions::kept.
};

// All peers make the same calls. No record is worth the model, so once they are open, one that
// fails only adds to `warnings`.
class Records {
 public:
  virtual ~Records() = default;

  virtual bool keeps_checkpoint() const = 0;

  // Claims the checkpoint for this run, and gives all peers the one that an earlier run left.
  virtual std::optional<Checkpoint> FindCheckpoint() = 0;

  // Runs `work`, and has its refusal name the checkpoint and the way out.
  virtual void AboutCheckpoint(absl::FunctionRef<void()> work) const = 0;

  // Comes once the run is sure to start, since it drops an earlier run's history.
  virtual void Open() = 0;

  // Comes after each epoch, and `at_end`.
  virtual void Show(const RunPlace& place, int64_t best_epoch, bool at_end, Warnings& warnings) = 0;

  // A run that stops has nothing else to go on from, so `at_stop` a failure is refused, as
  // DATA_LOSS.
  virtual void Save(const Checkpoint& checkpoint, bool at_stop, Warnings& warnings) = 0;
};

}  // namespace flatgrad::runtime
