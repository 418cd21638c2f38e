#include "flatgrad/runtime/train/train.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "flatgrad/graph/about.h"
#include "flatgrad/graph/initializer.h"
#include "flatgrad/graph/memory.h"
#include "flatgrad/runtime/train/learning_rate.h"
#include "flatgrad/runtime/train/non_finite.h"
#include "flatgrad/runtime/train/resume.h"
#include "flatgrad/runtime/train/validation_split.h"

namespace flatgrad::runtime {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kSecondsBetweenReports = 1;
constexpr int64_t kMostCount = std::numeric_limits<int32_t>::max();  // Two multiply safely.

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void CheckOptions(const TrainOptions& options, bool has_validation) {
  for (const auto& [name, count] :
       {std::pair("epochs", options.epochs), std::pair("batch", options.batch),
        std::pair("accumulate", options.accumulate)}) {
    Require(count >= 1 && count <= kMostCount, name, " is ", count, ", but must be from 1 to ",
            kMostCount, ".");
  }
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, double>>{
           {"clip_value", options.clip_value},
           {"clip_norm", options.clip_norm},
           {"patience", options.patience},
           {"checkpoint_steps", options.checkpoint_steps},
           {"checkpoint_seconds", options.checkpoint_seconds},
           {"max_iterations", options.max_iterations},
           {"memory_limit", options.memory_limit}}) {
    Require(value >= 0 && std::isfinite(value), name, " is ", value,
            ", but must be finite and not negative.");
  }
  const double split = options.validation_split;
  Require(split >= 0 && split < 1, "the validation split is ", split,
          ", but must be at least 0 and below 1.");
  Require(split == 0 || !has_validation, "give either data to validate on or a validation split.");
  Require(has_validation || split > 0 ||
              (options.patience == 0 && !options.keep_best && !options.best_by_accuracy),
          "early stopping and keeping the best need data to validate on, or a validation split.");
}

struct Split {
  Dataset training;
  std::optional<Dataset> validation;
};

Split SplitData(const Dataset& data, const Dataset* validation, const TrainOptions& options) {
  if (validation != nullptr) return {data, *validation};
  if (options.validation_split == 0) return {data};
  const std::vector<bool> is_held_out = ValidationSplit::Of(options).HeldOut(data.size());
  std::vector<int64_t> kept;
  std::vector<int64_t> held_out;
  for (int64_t sample = 0; sample < data.size(); ++sample) {
    (is_held_out[sample] ? held_out : kept).push_back(sample);
  }
  return {data.Subset(kept), data.Subset(held_out)};
}

NamedTensors Cloned(NamedTensors tensors) {
  for (auto& [name, tensor] : tensors) tensor = tensor.Clone();
  return tensors;
}

class Run {
 public:
  Run(const Graph& model, const Dataset& data, const Dataset* validation,
      const TrainOptions& options)
      : model_(model),
        options_(options),
        writes_(options.peers == nullptr || options.peers->rank() == 0),
        data_(SplitData(data, validation, options)),
        stored_(StoredTrainingOf(model)),
        setup_(ChooseOptimizer(stored_, options.optimizer)),
        step_samples_(options.batch * options.accumulate),
        rate_(setup_.optimizer,
              ScheduleStart().steps +
                  options.epochs * DivideRoundingUp(data_.training.size(), step_samples_),
              ScheduleStart().epochs + options.epochs),
        trainer_(model, setup_, options, data_.training, &warnings_),
        order_(data_.training.size()) {
    Require(!options.best_by_accuracy || trainer_.has_accuracy(),
            "the loss is no cross-entropy, so there is no accuracy to choose the best epoch by.");
    if (options.peers != nullptr || !options.checkpoint.empty()) {
      facts_ = FactsOf(model, data, options, setup_.optimizer);
      if (options.peers != nullptr) RequirePeersAgree(*options.peers, facts_, options);
      Resume();
    }
    if (options.on_warning) std::ranges::for_each(warnings_, options.on_warning);
  }

  TrainOutcome Finish() {
    if (options_.on_start) {
      options_.on_start({Describe(setup_.optimizer), trainer_.weight_count(), data_.training.size(),
                         data_.validation ? data_.validation->size() : 0, trainer_.slice_size(),
                         place_.now.step});
    }
    TrainEnd end = TrainEnd::kFinished;
    while (end == TrainEnd::kFinished && place_.now.epoch <= options_.epochs) {
      if (options_.patience > 0 && best_epoch_ > 0 &&
          std::ssize(place_.epochs) - best_epoch_ >= options_.patience) {
        end = TrainEnd::kOutOfPatience;
      } else if (!RunEpoch()) {
        end = TrainEnd::kStopped;
        Save();
      }
    }
    ShowHistory(/*at_end=*/true);
    return {Trained(), end, place_.now.step, place_.epochs, best_epoch_};
  }

 private:
  struct Counts {
    int64_t steps = 0;
    int64_t epochs = 0;
  };

  // A stored schedule goes on from where it was.
  Counts ScheduleStart() const {
    const OptimizerSettings& given = options_.optimizer;
    if (!stored_ || !given.schedule.kind.empty() || given.warmup_steps) return {};
    return {stored_->steps, stored_->epochs};
  }

  void Resume() {
    const std::optional<Checkpoint> found =
        FindCheckpoint(options_, facts_, trainer_.State(), &warnings_);
    if (!found) return;
    trainer_.Restore(found->state);
    place_ = found->place;
    best_epoch_ = BestEpoch(place_.epochs, options_.best_by_accuracy);
    if (!options_.keep_best) return;
    best_ = Cloned(found->best);
    if (best_.empty() && best_epoch_ > 0) {
      warnings_.emplace_back(
          "the checkpoint kept no best weights, so only a new best epoch counts.");
    }
  }

  // False if the run was stopped first.
  bool RunEpoch() {
    TrainProgress& now = place_.now;
    std::iota(order_.begin(), order_.end(), 0);
    if (options_.shuffle) Shuffle(options_.seed, now.epoch, absl::MakeSpan(order_));
    const Clock::time_point start = Clock::now();
    const double earlier_seconds = now.seconds;
    while (now.samples < std::ssize(order_)) {
      if (trainer_.AnyPeer(stop_ || (options_.cancelled != nullptr && *options_.cancelled)))
        return false;
      RunStep();
      now.seconds = earlier_seconds + SecondsSince(start);
      if (now.samples < std::ssize(order_) && CheckpointIsDue()) Save();
      if (options_.on_step && !options_.on_step(now)) stop_ = true;
    }
    if (data_.validation) {
      const std::optional<Evaluation> evaluation =
          About("validation", [&] { return trainer_.Evaluate(*data_.validation); });
      if (!evaluation) return false;
      now.validation_loss = evaluation->loss;
      now.accuracy = evaluation->accuracy;
    }
    now.seconds = earlier_seconds + SecondsSince(start);
    CloseEpoch();
    return true;
  }

  void RunStep() {
    TrainProgress& now = place_.now;
    const IntSpan samples = IntSpan(order_).subspan(now.samples, step_samples_);
    const IntSpan next = IntSpan(order_).subspan(now.samples + samples.size(), step_samples_);
    now.rate =
        rate_.After(ScheduleStart().steps + now.step, ScheduleStart().epochs + now.epoch - 1);
    const double loss = trainer_.Step(now.step + 1, now.rate, samples, next);
    place_.curve.Add(++now.step, loss);
    now.samples += std::ssize(samples);
    now.loss += (loss - now.loss) *
                (static_cast<double>(samples.size()) / static_cast<double>(now.samples));
  }

  void CloseEpoch() {
    const TrainProgress done = place_.now;
    place_.epochs.push_back(done);
    place_.now = {.epoch = done.epoch + 1, .step = done.step};
    best_epoch_ = best_epoch_ == 0 ? BestEpoch({done}, options_.best_by_accuracy)
                                   : BestEpoch({place_.epochs[best_epoch_ - 1], done},
                                               options_.best_by_accuracy);
    if (options_.keep_best && best_epoch_ == done.epoch) best_ = Cloned(trainer_.State().weights);
    Save();
    ShowHistory(/*at_end=*/false);
    if (options_.on_epoch && !options_.on_epoch(done)) stop_ = true;
  }

  bool CheckpointIsDue() const {
    return (options_.checkpoint_steps > 0 && place_.now.step % options_.checkpoint_steps == 0) ||
           (options_.checkpoint_seconds > 0 &&
            SecondsSince(last_save_) >= options_.checkpoint_seconds);
  }

  void Save() {
    if (!writes_ || options_.checkpoint.empty()) return;
    const absl::Status status = Guarded([&] {
      SaveCheckpoint({facts_, place_, trainer_.State(), best_}, options_.checkpoint);
    });
    last_save_ = Clock::now();
    if (status.ok()) return;
    RefuseWith(status.code(),
               absl::StrCat("checkpoint ", options_.checkpoint, ": ", status.message(),
                            ". Any earlier one is intact, and the run resumes from it."));
  }

  // The first write of the metrics replaces what a killed run left there.
  void ShowHistory(bool at_end) {
    if (!writes_) return;
    if (!options_.metrics.empty()) {
      WriteMetrics(options_.metrics, absl::MakeSpan(place_.epochs).subspan(lines_written_),
                   lines_written_ > 0);
      lines_written_ = place_.epochs.size();
    }
    if (options_.report.empty() || (!at_end && SecondsSince(last_report_) < kSecondsBetweenReports))
      return;
    WriteReport(options_.report, place_.epochs, place_.curve, place_.now.step, best_epoch_);
    last_report_ = Clock::now();
  }

  Graph Trained() const {
    const TrainerState state = trainer_.State();
    const NamedTensors& weights = best_.empty() ? state.weights : best_;
    Graph graph = model_;
    for (Leaf& leaf : graph.leaves) {
      const auto found = weights.find(graph.NameOf(leaf.value));
      if (found == weights.end()) continue;
      leaf.data = found->second.Cast(*leaf.dtype);
      if (AllFinite(leaf.data)) continue;
      RefuseWith(absl::StatusCode::kFailedPrecondition,
                 absl::StrCat("parameter ", Quoted(found->first), " is not finite as ",
                              NameOf(*leaf.dtype), " after step ", place_.now.step,
                              ". Try a lower rate."));
    }
    if (stored_) StoreTraining(Continued(state), graph);
    return graph;
  }

  // The stored set-up, for the next run to go on from this one.
  StoredTraining Continued(const TrainerState& state) const {
    StoredTraining next = *stored_;
    const bool same_optimizer = setup_.optimizer.name == next.optimizer.name;
    const bool last_weights = best_.empty() || best_epoch_ == std::ssize(place_.epochs);
    next.state.clear();
    next.steps = next.epochs = 0;
    if (same_optimizer && last_weights) {
      next.state = state.optimizer;
      next.steps = stored_->steps + place_.now.step;
      next.epochs = stored_->epochs + std::ssize(place_.epochs);
    }
    return next;
  }

  const Graph& model_;
  const TrainOptions& options_;
  const bool writes_;
  const Split data_;
  const std::optional<StoredTraining> stored_;
  const StoredTraining setup_;
  const int64_t step_samples_;
  const LearningRate rate_;
  Warnings warnings_;
  Trainer trainer_;
  RunFacts facts_;

  std::vector<int64_t> order_;  // Of this epoch's samples.
  RunPlace place_;
  int64_t best_epoch_ = 0;
  NamedTensors best_;
  bool stop_ = false;  // A callback asked for it.
  size_t lines_written_ = 0;
  Clock::time_point last_save_ = Clock::now();
  Clock::time_point last_report_;
};

}  // namespace

absl::StatusOr<TrainOutcome> Train(Graph graph, const Dataset& data, const Dataset* validation,
                                   const TrainOptions& options) {
  return Guarded([&] {
    CheckOptions(options, validation != nullptr);
    InitializeParameters(graph, options.seed);
    return Run(graph, data, validation, options).Finish();
  });
}

}  // namespace flatgrad::runtime
