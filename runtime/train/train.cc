#include "runtime/train/train.h"

#include <algorithm>
#include <chrono>
#include <ranges>

#include "base/about.h"
#include "graph/elements.h"
#include "runtime/train/data/order.h"
#include "runtime/train/records/first_release.h"
#include "runtime/train/records/resume.h"
#include "runtime/train/records/run_rate.h"
#include "runtime/train/step/lessons.h"
#include "runtime/train/step/validation.h"
#include "runtime/train/tuning/fine_tuning.h"
#include "runtime/transform/training/trained_graph.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/first_weights.h"

namespace flatgrad::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// A checkpoint holds every epoch so far, at about 0.1 us each. Past so many, an epoch's end is
// saved only if a hundred times that has gone by since the last save, so that the run stays linear.
constexpr size_t kEpochsAlwaysSaved = 1000;
constexpr double kSecondsBetweenSavesPerEpoch = 1e-5;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// What the range of no single option can tell.
void CheckOptions(const TrainOptions& options, RunData data, bool has_validation) {
  const double split = options.validation_split;
  Require(split < 1, "the validation split is ", split, ", but must be at least 0 and below 1.");
  Require(split == 0 || !has_validation, "give either data to validate on or a validation split.");
  Require(has_validation || split > 0 ||
              (options.patience == 0 && !options.keep_best && !options.best_by_accuracy),
          "early stopping and keeping the best need data to validate on, or a validation split.");
  if (data.samples == nullptr) {
    Require(split == 0, "whole batches cannot be split. Give other data to --validate.");
    Require(options.peers == nullptr, "whole batches cannot be shared among several processes.");
  } else if (data.samples->is_one_batch()) {
    Require(split == 0 && (options.batch_is_default || options.batch == 1),
            "the model takes these arrays only as a whole, so they cannot be cut by ",
            split == 0 ? "--batch" : "--validation-split",
            ". If only some have no batch axis, name each as NAME=none in --batch-axis.");
  }
}

// The samples of each side. Whole batches stay where they are.
struct Split {
  std::optional<Dataset> training;
  std::optional<Dataset> validation;
};

Split SplitData(const Dataset* samples, const TrainOptions& options) {
  if (samples == nullptr) return {};
  const Dataset& data = *samples;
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
  Run(Graph model, RunData data, RunData validation, const TrainOptions& options, Records& records)
      : model_(std::make_shared<Graph>(std::move(model))),
        options_(options),
        records_(records),
        split_(SplitData(data.samples, options)),
        data_(split_.training ? RunData(*split_.training) : data),
        held_out_(split_.validation ? RunData(*split_.validation) : validation),
        stored_(StoredTrainingOf(*model_)),
        setup_(ChooseOptimizer(stored_, options.optimizer)) {
    options_.on_non_finite = [this, &options](const Graph& graph, const NamedTensors& batch) {
      diverged_ = true;
      batch_is_bad_ = !std::ranges::all_of(std::views::values(batch), AllFinite);
      if (options.on_non_finite) options.on_non_finite(graph, batch);
    };
    if (held_out_) validation_.emplace(*model_, held_out_, data_.samples, options_);
    const std::optional<Checkpoint> checkpoint = Identify(data, validation);
    const FineTuning tuning = Tune(checkpoint);
    learner_.emplace(*model_, setup_, options_, warnings_);
    lessons_ = Lessons::Of(data_, *learner_, options_);
    const Trainer& trainer = FirstTrainer();
    if (data_.samples != nullptr && options_.batch_is_default && trainer.only_batch() > 0)
      options_.batch = trainer.only_batch();
    start_ = {.weights = trainer.weight_count(), .slice_size = trainer.slice_size()};
    facts_.merge(SettingsOf(options_, setup_.optimizer));
    Require(!options.best_by_accuracy || trainer.has_accuracy(),
            "the loss is no classifier's cross-entropy, so there is no accuracy to choose the best "
            "epoch by.");
    if (checkpoint) {
      Resume(*checkpoint);
    } else if (!tuning.head.empty()) {
      learner_->Restore({tuning.head});
    }
    StartRate();
    records_.Open();
    last_save_ = Clock::now();
    GiveWarnings();
  }

  TrainOutcome Finish() {
    const int64_t first_step = place_.now.step;
    if (options_.on_start) {
      const auto size_of = [](RunData data) { return data.samples ? data.samples->size() : 0; };
      options_.on_start(
          {Describe(setup_.optimizer), start_.weights, size_of(data_), size_of(held_out_),
           start_.slice_size, first_step, options_.batch, fine_tuning_,
           [this] { return learner_->TakeSnapshot(place_.now.step, std::ssize(place_.epochs)); }});
    }
    if (!place_.epochs.empty()) ShowHistory(/*at_end=*/false);
    const absl::StatusOr<TrainEnd> end = Guarded([&] { return RunEpochs(); });
    if (end.ok() || place_.now.step > 0) ShowHistory(/*at_end=*/true);
    const TrainEnd how = end.ok() ? *end : Salvage(end.status(), place_.now.step > first_step);
    return {Trained(), how, place_.now.step, place_.epochs, best_epoch_, end.status()};
  }

 private:
  std::optional<Checkpoint> Identify(RunData data, RunData validation) {
    if (options_.peers == nullptr && !records_.keeps_checkpoint()) return std::nullopt;
    std::optional<Checkpoint> checkpoint = records_.FindCheckpoint();
    if (checkpoint && checkpoint->facts.contains(kOfOwnLoop)) {
      records_.AboutCheckpoint(
          [] { Refuse("it is a trainer's, and only a trainer can resume it."); });
    }
    if (checkpoint && BeganInFirstRelease(*checkpoint)) {
      records_.AboutCheckpoint([&] { AdaptToFirstRelease(*checkpoint, *model_, options_); });
      facts_[kBegunBy] = "1.0";
    }
    facts_.merge(IdentityOf(*model_, data, validation, options_, setup_.optimizer.name));
    if (options_.peers != nullptr) {
      RunFacts given = SettingsOf(options_, setup_.optimizer);
      given.insert(facts_.begin(), facts_.end());
      RequirePeersAgree(*options_.peers, given, options_);
    }
    if (!checkpoint) return std::nullopt;
    ExcuseFirstRelease(*checkpoint, *model_, facts_, warnings_);
    records_.AboutCheckpoint([&] { RequireSameRun(*checkpoint, facts_); });
    // One that was stopped before its first step may not have finished choosing how to fine-tune.
    return checkpoint->place.now.step > 0 ? checkpoint : std::nullopt;
  }

  NamedTensors FirstBatch() const {
    std::optional<NamedTensors> batch = data_.batches->At(1, 0);
    Require(batch.has_value(), "the data has no batch.");
    return *std::move(batch);
  }

  const Trainer& FirstTrainer() {
    if (data_.samples != nullptr) return learner_->TrainerOf(*data_.samples);
    const NamedTensors batch = FirstBatch();
    return *About("batch 1 of epoch 1", [&] { return &learner_->TrainerOf(batch); });
  }

  // A run that resumes keeps the choice that it started with. Whole batches get only a rate.
  FineTuning Tune(const std::optional<Checkpoint>& checkpoint) {
    if (!MayFineTune(*model_, options_) || facts_.contains(kBegunBy)) return {};
    FineTuning tuning;
    if (checkpoint && checkpoint->facts.contains(kFineTuningFact)) {
      tuning = FineTuningFromText(checkpoint->facts.at(kFineTuningFact));
    } else if (data_.samples != nullptr) {
      tuning = ChooseFineTuning(*model_, *data_.samples, options_, /*may_fit_head=*/!checkpoint,
                                warnings_);
    } else {
      tuning = {MeasureRate(*model_, FirstBatch(), options_, warnings_), options_.batch};
    }
    facts_[kFineTuningFact] = ToText(tuning);
    if (data_.samples != nullptr) {
      fine_tuning_ = Apply(tuning, data_.samples->size(), options_);
    } else if (tuning.rate > 0) {
      options_.optimizer.rate = tuning.rate;
      fine_tuning_ = absl::StrCat("rate ", tuning.rate);
    }
    setup_ = ChooseOptimizer(stored_, options_.optimizer);
    return tuning;
  }

  void Resume(const Checkpoint& checkpoint) {
    records_.AboutCheckpoint([&] {
      RequireSameTensors(checkpoint, learner_->State());
      RequireResumable(checkpoint, options_, facts_, &warnings_);
    });
    learner_->Restore(checkpoint.state);
    place_ = checkpoint.place;
    best_epoch_ = BestEpoch(place_.epochs, options_.best_by_accuracy);
    if (!options_.keep_best || best_epoch_ == 0) return;
    best_ = Cloned(place_.IsAtEndOf(best_epoch_) ? checkpoint.state.weights : checkpoint.best);
  }

  EpochPlace InEpoch() const {
    const int64_t earlier = place_.epochs.empty() ? 0 : place_.epochs.back().step;
    return {place_.now.epoch, place_.now.step - earlier, place_.now.samples};
  }

  // A stored schedule goes on from where it was.
  void StartRate() {
    std::optional<RunRate::Outlook> outlook;
    if (const std::optional<int64_t> steps = lessons_->StepsLeft({})) {
      outlook = {options_.epochs, *steps, lessons_->StepsLeft(InEpoch()).value_or(0)};
    }
    const bool goes_on = stored_ && ContinuesSchedule(options_.optimizer);
    rate_.emplace(setup_.optimizer, goes_on ? Elapsed{stored_->steps, stored_->epochs} : Elapsed(),
                  place_, outlook);
  }

  TrainEnd RunEpochs() {
    while (place_.now.epoch <= options_.epochs) {
      if (IsOutOfPatience()) return TrainEnd::kOutOfPatience;
      // A source of batches stops the run by a refusal.
      const absl::StatusOr<bool> is_done = Guarded([&] { return RunEpoch(); });
      if (!absl::IsCancelled(is_done.status()) && OrRefuse(is_done)) continue;
      Save(/*at_stop=*/true);
      return TrainEnd::kStopped;
    }
    return TrainEnd::kFinished;
  }

  // False if the run was stopped first.
  bool RunEpoch() {
    TrainProgress& now = place_.now;
    const Clock::time_point start = Clock::now();
    const double earlier_seconds = now.seconds;
    scored_samples_ = now.samples;
    while (!lessons_->IsOver(InEpoch())) {
      if (AnyPeer(stop_ || (options_.cancelled != nullptr && *options_.cancelled))) return false;
      if (!RunStep()) break;
      now.seconds = earlier_seconds + SecondsSince(start);
      if (!lessons_->IsOver(InEpoch()) && CheckpointIsDue()) Save(/*at_stop=*/false);
      if (options_.on_step && !options_.on_step(now)) stop_ = true;
    }
    if (validation_) {
      const std::optional<Evaluation> evaluation =
          validation_->Score(*learner_, now.epoch, warnings_);
      if (!evaluation) return false;
      now.validation_loss = evaluation->loss;
      now.accuracy = evaluation->accuracy;
      now.metrics.insert(evaluation->metrics.begin(), evaluation->metrics.end());
    }
    now.seconds = earlier_seconds + SecondsSince(start);
    now.part = 1;
    CloseEpoch();
    return true;
  }

  bool AnyPeer(bool says) {
    return options_.peers == nullptr ? says : learner_->TrainerOf(*data_.samples).AnyPeer(says);
  }

  // False if the epoch had none left.
  bool RunStep() {
    TrainProgress& now = place_.now;
    const double rate = rate_->Next(lessons_->StepsLeft(InEpoch()).value_or(0));
    const std::optional<Lesson> lesson = lessons_->Step(InEpoch(), {now.step + 1, rate});
    if (!lesson) return false;
    now.rate = rate;
    now.step_loss = lesson->loss;
    place_.curve.Add(++now.step, lesson->loss);
    now.samples += lesson->samples;
    if (const std::optional<int64_t> left = lessons_->StepsLeft(InEpoch())) {
      const auto all = static_cast<double>(lessons_->StepsLeft({}).value_or(0));
      now.part = 1 - static_cast<double>(*left) / std::max(all, 1.0);
    }
    if (!lesson->has_loss) return true;
    scored_samples_ += lesson->samples;
    const double share =
        static_cast<double>(lesson->samples) / static_cast<double>(scored_samples_);
    now.loss += (lesson->loss - now.loss) * share;
    for (const auto& [name, term] : lesson->terms)
      now.metrics[name] += (term - now.metrics[name]) * share;
    return true;
  }

  void CloseEpoch() {
    const TrainProgress done = place_.now;
    place_.epochs.push_back(done);
    place_.now = {.epoch = done.epoch + 1, .step = done.step};
    rate_->EndEpoch();
    best_epoch_ = BestEpoch({best_epoch_ > 0 ? place_.epochs[best_epoch_ - 1] : done, done},
                            options_.best_by_accuracy);
    if (options_.keep_best && best_epoch_ == done.epoch) best_ = Cloned(learner_->State().weights);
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
      records_.Save({facts_, place_, learner_->State(), best_, {}, model_, options_.kept}, at_stop,
                    warnings_);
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
  TrainEnd Salvage(const absl::Status& failure, bool has_trained) {
    if (diverged_ && !best_.empty()) return TrainEnd::kDiverged;
    if (!diverged_ && has_trained && (!place_.epochs.empty() || absl::IsDataLoss(failure))) {
      return TrainEnd::kCutShort;
    }
    if (has_trained && (!diverged_ || batch_is_bad_) && options_.on_abandoned) {
      Guarded([&] { options_.on_abandoned(Trained()); }).IgnoreError();
    }
    throw Refusal{failure};
  }

  Graph Trained() {
    TrainedState state = learner_->State();
    if (!best_.empty()) state.weights = best_;
    return TrainedGraph(*model_, setup_, state, place_.now.step, std::ssize(place_.epochs),
                        /*with_optimizer=*/best_.empty() || place_.IsAtEndOf(best_epoch_));
  }

  const std::shared_ptr<Graph> model_;
  TrainOptions options_;  // With what is chosen for fine-tuning.
  Warnings warnings_;     // Those that are yet to be given.
  Records& records_;
  const Split split_;
  const RunData data_;
  const RunData held_out_;
  const std::optional<StoredTraining> stored_;
  StoredTraining setup_;
  RunFacts facts_;
  std::string fine_tuning_;
  TrainStart start_;  // What the first trainer tells of it.
  std::optional<Learner> learner_;
  std::unique_ptr<Lessons> lessons_;
  std::optional<Validation> validation_;
  std::optional<RunRate> rate_;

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

absl::StatusOr<TrainOutcome> Train(Graph graph, RunData data, RunData validation,
                                   const TrainOptions& options, Records& records) {
  return Guarded([&] {
    CheckOptions(options, data, static_cast<bool>(validation));
    InitializeParameters(graph, options.seed);
    KeepTrainable(graph, options.train);
    return Run(std::move(graph), data, validation, options, records).Finish();
  });
}

}  // namespace flatgrad::runtime
