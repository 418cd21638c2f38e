#include "runtime/train/train.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <ranges>

#include "base/memory.h"
#include "base/refusal.h"
#include "graph/elements.h"
#include "runtime/train/data/dataset.h"
#include "runtime/train/records/first_release.h"
#include "runtime/train/records/resume.h"
#include "runtime/train/step/learning_rate.h"
#include "runtime/train/step/validation.h"
#include "runtime/train/tuning/fine_tuning.h"
#include "runtime/transform/training/trained_graph.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/first_weights.h"

namespace flatgrad::runtime {
namespace {

using Clock = std::chrono::steady_clock;

constexpr char kFineTuningFact[] = "fine-tuning";

// A checkpoint holds every epoch so far, at about 0.1 us each. Past so many, an epoch's end is
// saved only if a hundred times that has gone by since the last save, so that the run stays linear.
constexpr size_t kEpochsAlwaysSaved = 1000;
constexpr double kSecondsBetweenSavesPerEpoch = 1e-5;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// What the range of no single option can tell.
void CheckOptions(const TrainOptions& options, bool has_validation) {
  const double split = options.validation_split;
  Require(split < 1, "the validation split is ", split, ", but must be at least 0 and below 1.");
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

class Run {
 public:
  Run(Graph model, const Dataset& data, const Dataset* validation, const TrainOptions& options,
      Records& records)
      : model_(std::move(model)),
        options_(options),
        records_(records),
        data_(SplitData(data, validation, options)),
        stored_(StoredTrainingOf(model_)),
        setup_(ChooseOptimizer(stored_, options.optimizer)),
        order_(data_.training.size()) {
    options_.on_non_finite = [this, &options](const Graph& graph, const NamedTensors& batch) {
      diverged_ = true;
      batch_is_bad_ = !std::ranges::all_of(std::views::values(batch), AllFinite);
      if (options.on_non_finite) options.on_non_finite(graph, batch);
    };
    if (data_.validation) validation_.emplace(*data_.validation);
    const std::optional<Checkpoint> checkpoint = Identify(data, validation);
    const FineTuning tuning = Tune(checkpoint);
    trainer_.emplace(model_, setup_, options_, data_.training, &warnings_);
    if (options_.batch_is_default && trainer_->only_batch() > 0)
      options_.batch = trainer_->only_batch();
    facts_.merge(SettingsOf(options_, setup_.optimizer));
    Require(!options.best_by_accuracy || trainer_->has_accuracy(),
            "the loss is no cross-entropy, so there is no accuracy to choose the best epoch by.");
    if (checkpoint) {
      Resume(*checkpoint);
    } else if (!tuning.head.empty()) {
      trainer_->Restore({tuning.head, trainer_->State().optimizer});
    }
    rate_.emplace(setup_.optimizer, Course());
    records_.Open();
    last_save_ = Clock::now();
    GiveWarnings();
  }

  TrainOutcome Finish() {
    const int64_t first_step = place_.now.step;
    if (options_.on_start) {
      options_.on_start({Describe(setup_.optimizer), trainer_->weight_count(),
                         data_.training.size(), data_.validation ? data_.validation->size() : 0,
                         trainer_->slice_size(), first_step, options_.batch, fine_tuning_});
    }
    if (!place_.epochs.empty()) ShowHistory(/*at_end=*/false);
    const absl::StatusOr<TrainEnd> end = Guarded([&] { return RunEpochs(); });
    if (end.ok() || place_.now.step > 0) ShowHistory(/*at_end=*/true);
    const TrainEnd how = end.ok() ? *end : Salvage(end.status(), place_.now.step > first_step);
    return {Trained(), how, place_.now.step, place_.epochs, best_epoch_, end.status()};
  }

 private:
  std::optional<Checkpoint> Identify(const Dataset& data, const Dataset* validation) {
    if (options_.peers == nullptr && !records_.keeps_checkpoint()) return std::nullopt;
    std::optional<Checkpoint> checkpoint = records_.FindCheckpoint();
    if (checkpoint && BeganInFirstRelease(*checkpoint)) {
      records_.AboutCheckpoint([&] { AdaptToFirstRelease(*checkpoint, model_, options_); });
      facts_[kBegunBy] = "1.0";
    }
    facts_.merge(IdentityOf(model_, data, validation, options_, setup_.optimizer.name));
    if (options_.peers != nullptr) {
      RunFacts given = SettingsOf(options_, setup_.optimizer);
      given.insert(facts_.begin(), facts_.end());
      RequirePeersAgree(*options_.peers, given, options_);
    }
    if (!checkpoint) return std::nullopt;
    ExcuseFirstRelease(*checkpoint, model_, facts_, warnings_);
    records_.AboutCheckpoint([&] { RequireSameRun(*checkpoint, facts_); });
    // One that was stopped before its first step may not have finished choosing how to fine-tune.
    return checkpoint->place.now.step > 0 ? checkpoint : std::nullopt;
  }

  // A run that resumes keeps the choice that it started with.
  FineTuning Tune(const std::optional<Checkpoint>& checkpoint) {
    if (!MayFineTune(model_, options_) || facts_.contains(kBegunBy)) return {};
    FineTuning tuning;
    if (checkpoint && checkpoint->facts.contains(kFineTuningFact)) {
      tuning = FineTuningFromText(checkpoint->facts.at(kFineTuningFact));
    } else {
      tuning = ChooseFineTuning(model_, data_.training, options_, /*may_fit_head=*/!checkpoint,
                                warnings_);
    }
    facts_[kFineTuningFact] = ToText(tuning);
    fine_tuning_ = Apply(tuning, data_.training.size(), options_);
    setup_ = ChooseOptimizer(stored_, options_.optimizer);
    return tuning;
  }

  void Resume(const Checkpoint& checkpoint) {
    records_.AboutCheckpoint(
        [&] { RequireResumable(checkpoint, options_, facts_, trainer_->State(), &warnings_); });
    trainer_->Restore(checkpoint.state);
    place_ = checkpoint.place;
    best_epoch_ = BestEpoch(place_.epochs, options_.best_by_accuracy);
    if (!options_.keep_best || best_epoch_ == 0) return;
    best_ = Cloned(place_.IsAtEndOf(best_epoch_) ? checkpoint.state.weights : checkpoint.best);
  }

  int64_t step_samples() const { return options_.batch * options_.accumulate; }
  int64_t StepsFor(int64_t samples) const { return DivideRoundingUp(samples, step_samples()); }

  // The schedule's counts after so many of this run's steps and epochs, and samples of the next
  // epoch. A stored schedule goes on from where it was.
  Elapsed ElapsedAt(int64_t steps, int64_t epochs, int64_t samples) const {
    const int64_t per_epoch = StepsFor(std::ssize(order_));
    const int64_t paced = (epochs + 1) * per_epoch - StepsFor(std::ssize(order_) - samples);
    if (!stored_ || !ContinuesSchedule(options_.optimizer)) return {steps, epochs, paced};
    // Its many steps of a smaller batch must not use up the schedule.
    const int64_t earlier = stored_->epochs > 0
                                ? std::min(stored_->steps, stored_->epochs * per_epoch)
                                : stored_->steps;
    return {stored_->steps + steps, stored_->epochs + epochs, earlier + paced};
  }

  std::vector<Elapsed> Course() const {
    const TrainProgress& now = place_.now;
    std::vector<Elapsed> course = {ElapsedAt(0, 0, 0)};
    for (const TrainProgress& done : place_.epochs) {
      course.push_back(ElapsedAt(done.step, done.epoch, 0));
    }
    course.push_back(ElapsedAt(now.step, now.epoch - 1, now.samples));
    if (now.epoch > options_.epochs) return course;
    const int64_t steps = now.step + StepsFor(std::ssize(order_) - now.samples);
    course.push_back(ElapsedAt(steps, now.epoch, 0));
    course.push_back(ElapsedAt(steps + (options_.epochs - now.epoch) * StepsFor(std::ssize(order_)),
                               options_.epochs, 0));
    return course;
  }

  TrainEnd RunEpochs() {
    while (place_.now.epoch <= options_.epochs) {
      if (IsOutOfPatience()) return TrainEnd::kOutOfPatience;
      if (RunEpoch()) continue;
      Save(/*at_stop=*/true);
      return TrainEnd::kStopped;
    }
    return TrainEnd::kFinished;
  }

  // False if the run was stopped first.
  bool RunEpoch() {
    TrainProgress& now = place_.now;
    std::iota(order_.begin(), order_.end(), 0);
    if (options_.shuffle) Shuffle(options_.seed, now.epoch, absl::MakeSpan(order_));
    const Clock::time_point start = Clock::now();
    const double earlier_seconds = now.seconds;
    scored_samples_ = now.samples;
    while (now.samples < std::ssize(order_)) {
      if (trainer_->AnyPeer(stop_ || (options_.cancelled != nullptr && *options_.cancelled)))
        return false;
      RunStep();
      now.seconds = earlier_seconds + SecondsSince(start);
      if (now.samples < std::ssize(order_) && CheckpointIsDue()) Save(/*at_stop=*/false);
      if (options_.on_step && !options_.on_step(now)) stop_ = true;
    }
    if (validation_) {
      const std::optional<Evaluation> evaluation = validation_->Score(*trainer_, warnings_);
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
    const IntSpan samples = IntSpan(order_).subspan(now.samples, step_samples());
    const IntSpan next = IntSpan(order_).subspan(now.samples + samples.size(), step_samples());
    now.rate = rate_->After(ElapsedAt(now.step, now.epoch - 1, now.samples));
    const double loss = trainer_->Step(now.step + 1, now.rate, samples, next);
    place_.curve.Add(++now.step, loss);
    now.samples += std::ssize(samples);
    if (!trainer_->had_loss()) return;
    scored_samples_ += std::ssize(samples);
    now.loss += (loss - now.loss) *
                (static_cast<double>(samples.size()) / static_cast<double>(scored_samples_));
  }

  void CloseEpoch() {
    const TrainProgress done = place_.now;
    place_.epochs.push_back(done);
    place_.now = {.epoch = done.epoch + 1, .step = done.step};
    best_epoch_ = BestEpoch({best_epoch_ > 0 ? place_.epochs[best_epoch_ - 1] : done, done},
                            options_.best_by_accuracy);
    if (options_.keep_best && best_epoch_ == done.epoch) best_ = Cloned(trainer_->State().weights);
    if (EpochIsWorthSaving()) Save(/*at_stop=*/false);
    ShowHistory(/*at_end=*/false);
    if (options_.on_epoch && !options_.on_epoch(done)) stop_ = true;
  }

  bool IsOutOfPatience() const {
    return options_.patience > 0 && best_epoch_ > 0 &&
           std::ssize(place_.epochs) - best_epoch_ >= options_.patience;
  }

  bool EpochIsWorthSaving() const {
    const size_t epochs = place_.epochs.size();
    return epochs <= kEpochsAlwaysSaved || place_.now.epoch > options_.epochs ||
           IsOutOfPatience() || CheckpointIsDue() ||
           SecondsSince(last_save_) >= kSecondsBetweenSavesPerEpoch * static_cast<double>(epochs);
  }

  bool CheckpointIsDue() const {
    return (options_.checkpoint_steps > 0 && place_.now.step % options_.checkpoint_steps == 0) ||
           (options_.checkpoint_seconds > 0 &&
            SecondsSince(last_save_) >= options_.checkpoint_seconds);
  }

  void Save(bool at_stop) {
    if (records_.keeps_checkpoint()) {
      records_.Save({facts_, place_, trainer_->State(), best_}, at_stop, warnings_);
      last_save_ = Clock::now();
    }
    GiveWarnings();
  }

  void ShowHistory(bool at_end) {
    records_.Show(place_, best_epoch_, at_end, warnings_);
    GiveWarnings();
  }

  void GiveWarnings() {
    if (options_.on_warning) std::ranges::for_each(warnings_, options_.on_warning);
    warnings_.clear();
  }

  // How a failed run ends, if its weights are worth having. Otherwise it refuses. A fault that the
  // first pass finds in the data or the model was there from the start, and so is plain bad input.
  TrainEnd Salvage(const absl::Status& failure, bool has_trained) const {
    if (diverged_ && !best_.empty()) return TrainEnd::kDiverged;
    if (!diverged_ && has_trained && (!place_.epochs.empty() || absl::IsDataLoss(failure))) {
      return TrainEnd::kCutShort;
    }
    if (has_trained && (!diverged_ || batch_is_bad_) && options_.on_abandoned) {
      Guarded([&] { options_.on_abandoned(Trained()); }).IgnoreError();
    }
    throw Refusal{failure};
  }

  Graph Trained() const {
    TrainedState state = trainer_->State();
    if (!best_.empty()) state.weights = best_;
    return TrainedGraph(model_, setup_, state, place_.now.step, std::ssize(place_.epochs),
                        /*with_optimizer=*/best_.empty() || place_.IsAtEndOf(best_epoch_));
  }

  Graph model_;
  TrainOptions options_;  // With what is chosen for fine-tuning.
  Warnings warnings_;     // Those that are yet to be given.
  Records& records_;
  const Split data_;
  const std::optional<StoredTraining> stored_;
  StoredTraining setup_;
  RunFacts facts_;
  std::string fine_tuning_;
  std::optional<Trainer> trainer_;
  std::optional<Validation> validation_;
  std::optional<LearningRate> rate_;

  std::vector<int64_t> order_;  // Of this epoch's samples.
  RunPlace place_;
  Clock::time_point last_save_;
  int64_t scored_samples_ = 0;  // Those that this epoch's loss is a mean over.
  int64_t best_epoch_ = 0;
  NamedTensors best_;
  bool stop_ = false;  // A callback asked for it.
  bool diverged_ = false;
  bool batch_is_bad_ = false;  // Then it is to blame for that, and not the weights.
};

}  // namespace

absl::StatusOr<TrainOutcome> Train(Graph graph, const Dataset& data, const Dataset* validation,
                                   const TrainOptions& options, Records& records) {
  return Guarded([&] {
    CheckOptions(options, validation != nullptr);
    InitializeParameters(graph, options.seed);
    KeepTrainable(graph, options.train);
    return Run(std::move(graph), data, validation, options, records).Finish();
  });
}

}  // namespace flatgrad::runtime
