// Trains a graph's parameters, one step at a time. Internal; one thread at a time, and a failure is
// refused (refusal.h).
//
// Where a step's samples run at once, one plan does the forward pass, the backward pass and the
// update. Otherwise the parts' gradients are summed first. New weights are written beside the old,
// so a step that fails spoils none. A warm step allocates nothing.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/train/data/batches.h"
#include "runtime/train/step/batch_cutter.h"
#include "runtime/train/step/gradient_exchange.h"
#include "runtime/train/step/peer_moments.h"
#include "runtime/train/step/stepper.h"
#include "runtime/transform/training/step.h"
#include "runtime/transform/training/trained_graph.h"

namespace flatgrad::runtime {

struct Evaluation {
  double loss = 0;                 // The mean of the batches' losses, weighted as ScoreSums says.
  std::optional<double> accuracy;  // From 0 to 1, where the loss is a cross-entropy.
  Metrics metrics;
};

// What some batches add up to on the way to an Evaluation.
struct ScoreSums {
  double loss = 0;    // Each batch's, times its weight.
  double weight = 0;  // A batch's is its samples, or for a language model the tokens that count.
  struct Term {
    const LossTerm* term;  // A trainer's.
    double loss = 0;
    MetricSums metric;
  };
  std::vector<Term> terms;

  Evaluation Mean() const;
};

// Whether a trainer with these options may cut its batches only to save memory.
bool SavesMemory(const TrainOptions& options);

// The pass that a trainer with these options runs. `as_given` is as in PassOptions.
ForwardPass PassFor(const Graph& model, const TrainOptions& options, const SampleSource& data,
                    Warnings* warnings, bool as_given = false);

class Trainer {
 public:
  // `setup` is from ChooseOptimizer. `options` must outlive this.
  Trainer(const Graph& model, const StoredTraining& setup, const TrainOptions& options,
          const Dataset& data, Warnings* warnings);
  // With a pass that has no parts, and only for the calls that take a Batch.
  Trainer(const StoredTraining& setup, const TrainOptions& options, ForwardPass pass,
          Warnings* warnings);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  // Makes the run's step number `step`, from 1, and returns the loss from before the update. All
  // peers give the same samples. `next` are those of the following step, to be read meanwhile.
  double Step(int64_t step, double rate, IntSpan samples, IntSpan next = {});
  // The same for other samples, which take the place of the data. They are read in place, unless
  // the pass has parts.
  double Step(int64_t step, double rate, const Batch& batch);

  // Its tensors are the trainer's, and last until its next call.
  struct Gradients {
    NamedTensors arrays;
    NamedTensors statistics;  // Of the batch norms, which have seen the batch.
    double loss = 0;
    double weight = 0;  // See ForwardPass::count and adds_up.
    bool adds_up = false;
  };
  // As Step, but with no update. `first` counts the samples of the step's earlier batches.
  Gradients GradientsOf(int64_t step, const Batch& batch, int64_t first);
  // For a caller who has found those, or what it made of them, not to be finite.
  [[noreturn]] void RefuseGradients(int64_t step);

  // False if the last step's loss was a mean over nothing, as when every label is ignored.
  bool had_loss() const { return count_ != 0; }

  // The last step's losses by their names, if there are several.
  Metrics Terms() const;

  // In inference mode. Nothing if TrainOptions::cancelled cut it short.
  std::optional<Evaluation> Evaluate(const Dataset& data);
  // Adds one batch, which has `first` samples before it.
  void Score(const Batch& batch, int64_t first, ScoreSums& scores);

  // Whether any peer says so.
  bool AnyPeer(bool says);

  // Puts the trainer's tensors into `state`. The step after next overwrites them.
  void Report(TrainedState& state) const;
  // Takes over those of its tensors that `state` has, which nobody else may write to. Returns
  // whether it has just the weights that Report gives.
  bool Adopt(const TrainedState& state, bool copies_statistics = false);

  int64_t weight_count() const;
  int64_t slice_size() const { return pass_.slice_size; }
  int64_t only_batch() const { return cutter_.only_batch(); }
  bool has_accuracy() const { return pass_.classifier.has_value(); }

 private:
  void StartGraph(const StoredTraining& setup, Warnings* warnings);
  void StartLeaves();
  void Use(const Dataset& data);
  void StartStep(int64_t step, int64_t first);
  void Feed(const Batch& batch);
  void Place(BatchPart part, int64_t rows, int64_t samples);
  void CutShare(IntSpan samples, int rank, std::vector<BatchPart>& parts) const;
  void FeedPart(BatchFeeder& feeder, IntSpan samples, BatchPart part, IntSpan next);
  double RunWhole();
  double EndStep(int64_t step, double loss, IntSpan samples);
  double RunParts(IntSpan samples, IntSpan next);
  IntSpan After(const BatchPart& part, IntSpan samples, IntSpan next) const;
  void FindTotals(Stepper& stepper, BatchFeeder& feeder, IntSpan samples, bool trains);
  void StartPeers(Stepper& stepper, const BatchPart& part, bool offers);
  void SumOverPeers(double& loss, double share);
  // These also add each loss to terms_.
  double SumOfLosses(absl::Span<const Tensor> results);
  double LossOfPart(absl::Span<const Tensor> results);
  bool UpdateIsFinite() const;
  // With no `samples`, it is about the batch that was fed last.
  [[noreturn]] void RefuseStep(int64_t step, IntSpan samples, bool has_updated = true);
  void StartEvaluation();
  void ScoreSamples(BatchFeeder& feeder, BatchFeeder& totalled_feeder, IntSpan samples,
                    IntSpan next, ScoreSums& scores);
  void StartScoring(int64_t first, ScoreSums& scores);
  void AddBatch(double loss, int64_t samples, double count, ScoreSums& scores) const;
  double ScorePart(int64_t samples, double& loss, ScoreSums& scores);

  const TrainOptions& options_;
  Peers& peers_;
  const int64_t earlier_steps_;  // Of the stored optimizer.
  const ForwardPass pass_;
  const BatchCutter cutter_{pass_, options_};
  std::shared_ptr<Graph> graph_;  // The training pass, with the gradients and the updates.
  StepValues step_;
  std::vector<ValueId> variables_;
  std::vector<const Leaf*> inputs_;  // The model's own, in the pass for inference.
  LeafTensors leaves_;

  std::unique_ptr<PeerMoments> moments_;
  std::unique_ptr<GradientExchange> exchange_;
  std::optional<Stepper> update_;
  std::optional<Stepper> differentiate_;  // The same without the update.
  std::optional<Stepper> accumulate_;     // Adds a part to StepValues::sums.
  std::optional<Stepper> offer_;          // Hands the last part to exchange_.
  std::optional<Stepper> evaluate_;
  std::optional<BatchFeeder> feeder_;
  // For the first pass over a batch's parts, which reads only the arrays that it needs.
  std::optional<Stepper> total_;
  std::optional<Stepper> evaluate_total_;
  std::optional<BatchFeeder> totalled_feeder_;

  int64_t first_ = 0;                // The step's samples in its earlier batches.
  absl::Span<const Tensor> checks_;  // The last update's update_sums and clipped_sums.
  double count_ = 1;                 // The last step's sum of ForwardPass::count.
  std::vector<double> terms_ = std::vector<double>(pass_.losses.size());  // Of the last batch.
  std::vector<BatchPart> parts_;
  std::vector<BatchPart> next_parts_;
  std::vector<Tensor> old_statistics_;  // From before the step's first part.
  std::vector<int64_t> rows_;
  std::vector<int64_t> next_rows_;
  Tensor vote_;   // For AnyPeer.
  Tensor tally_;  // For SumOverPeers.
};

}  // namespace flatgrad::runtime
