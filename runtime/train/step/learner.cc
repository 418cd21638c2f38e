#include "runtime/train/step/learner.h"

#include <algorithm>
#include <ranges>

#include "base/refusal.h"
#include "graph/batch_axis.h"
#include "graph/signature.h"
#include "runtime/train/data/trials.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/values/choose_values.h"

namespace flatgrad::runtime {
namespace {

constexpr size_t kMostUpdaters = 8;  // Such as one for each side of a GAN.
// Each trainer has a second copy of the weights and of the optimizer's states, and its plans.
constexpr int64_t kMostWeightsOfTrainers = int64_t{1} << 24;
constexpr int64_t kMostTrainers = 128;  // Enough for the lengths that sentences have.

// The example for a pass that cuts no batch.
class OneBatch final : public SampleSource {
 public:
  OneBatch(const Graph& model, const Batch& batch) : size_(batch.samples) {
    for (const auto& [name, array] : batch.arrays) {
      if (model.FindLeaf(model.Find(name))->data) continue;  // A later batch may leave it out.
      if (model.signature().ports.BatchAxisOf(name) == kNoBatchAxis) {
        whole_[name] = array.Clone();
      } else {
        sampled_[name] = array;
      }
    }
  }

  int64_t size() const override { return size_; }
  const NamedTensors& first_sample() const override { return sampled_; }
  const NamedTensors& whole() const override { return whole_; }
  NamedTensors Take(IntSpan /*samples*/) const override { return sampled_; }

 private:
  int64_t size_;
  NamedTensors sampled_;
  NamedTensors whole_;
};

std::string SampleTypesOf(const Batch& batch) {
  // One sample is too few for the trial that frees a fixed batch.
  std::string text = batch.samples == 1 ? "one" : "";
  for (const auto& [name, array] : batch.arrays) {
    absl::StrAppend(&text, Quoted(name), ToString(BatchType(array.type(), kAnySize)));
  }
  return text;
}

}  // namespace

Learner::Learner(const Graph& model, StoredTraining setup, const TrainOptions& options,
                 Warnings& warnings)
    : model_(model),
      setup_(std::move(setup)),
      options_(options),
      batch_options_(options),
      warnings_(warnings) {
  batch_options_.batch = INT32_MAX;
  batch_options_.accumulate = 1;
  batch_options_.peers = nullptr;
}

Trainer& Learner::TrainerOf(const Dataset& data) {
  if (!of_dataset_) {
    of_dataset_ = std::make_unique<Trainer>(model_, setup_, options_, data, &warnings_);
  }
  HandTo(of_dataset_.get());
  return *of_dataset_;
}

Batch Learner::Check(const NamedTensors& arrays) {
  if (!checker_) {
    const std::vector<ValueId> losses = ChooseLosses(model_, options_.losses);
    checker_.emplace(model_, losses);
    runs_in_parts_ = SavesMemory(options_) && RunsInParts(model_, losses);
  }
  Batch batch = checker_->Check(arrays, as_given_ || !cutting_.empty() ? nullptr : &warnings_);
  // Broadcasting would hide the slip.
  if (batch.broadcasts && lines_up_ == true) Refuse(batch.disagreement, " ", kAxisAdvice);
  return batch;
}

std::unique_ptr<Trainer> Learner::MakeTrainer(const Batch& batch) {
  Warnings found;
  std::unique_ptr<Trainer> trainer;
  if (batch.needs_cutting || runs_in_parts_) {
    const Dataset data(SamplesFirst(model_), ChooseLosses(model_, options_.losses),
                       Cloned(batch.arrays), nullptr, TrialsFor(options_));
    trainer = std::make_unique<Trainer>(model_, setup_, batch_options_, data, &found);
  } else {
    trainer = std::make_unique<Trainer>(
        setup_, batch_options_,
        PassFor(model_, batch_options_, OneBatch(model_, batch), &found, /*as_given=*/true),
        &found);
  }
  for (const std::string& warning : found) {
    if (warned_.insert(warning).second) warnings_.push_back(warning);
  }
  return trainer;
}

Trainer& Learner::TrainerFor(const Batch& batch) {
  if (!batch.needs_cutting && !runs_in_parts_) {
    if (!as_given_) as_given_ = MakeTrainer(batch);
    HandTo(as_given_.get());
    return *as_given_;
  }
  const std::string key = batch.needs_cutting ? SampleTypesOf(batch) : "";
  if (!cutting_.contains(key)) {
    std::unique_ptr<Trainer> trainer = MakeTrainer(batch);
    const int64_t most = kMostWeightsOfTrainers / std::max<int64_t>(trainer->weight_count(), 1);
    HandTo(nullptr);
    if (std::ssize(cutting_) > std::min(most, kMostTrainers)) cutting_.erase(cutting_.begin());
    cutting_[key] = std::move(trainer);
  }
  HandTo(cutting_[key].get());
  return *holder_;
}

void Learner::HandTo(Trainer* trainer) {
  if (trainer == holder_) return;
  if (holder_ != nullptr) holder_->Report(state_);
  holder_ = trainer;
  if (holder_ != nullptr) trains_others_ |= !holder_->Adopt(state_);
}

Lesson Learner::Learn(const NamedTensors& arrays, Turn turn) {
  const Batch batch = Check(arrays);
  Lesson lesson{.samples = batch.samples};
  try {
    Trainer& trainer = TrainerFor(batch);
    if (std::exchange(trains_others_, false) && turn.step > 1) CountStepsApart(turn);
    const bool is_fused = turn.updates && gathered_.batches == 0 && state_.steps.empty();
    lesson.loss = is_fused ? trainer.Step(turn.step, turn.rate, batch)
                           : LearnByGradients(trainer, batch, turn);
    lesson.has_loss = trainer.had_loss();
    lesson.terms = trainer.Terms();
  } catch (const Refusal& refusal) {
    if (batch.disagreement.empty() || batch.needs_cutting || lines_up_ == false ||
        !absl::IsInvalidArgument(refusal.status)) {
      throw;
    }
    Refuse(refusal.status.message(), "\nIn this batch, ", batch.disagreement);
  }
  if (!batch.disagreement.empty() || (batch.samples > 1 && !lines_up_)) {
    lines_up_ = batch.disagreement.empty();
  }
  return lesson;
}

double Learner::LearnByGradients(Trainer& trainer, const Batch& batch, Turn turn) {
  Require(gathered_.batches == 0 || gathered_.samples > 0,
          "gradients from outside are gathered for this step, and a batch cannot join them.");
  // The trainer's statistics count only once the gradients have been taken too.
  HandTo(nullptr);
  trainer.Adopt(state_, /*copies_statistics=*/true);
  const Trainer::Gradients found = trainer.GradientsOf(turn.step, batch, gathered_.samples);
  const double scale = found.adds_up ? 1 : found.weight;
  const double weight = found.adds_up && gathered_.batches > 0 ? 0 : scale;
  const absl::Status status = Guarded([&] {
    Gather(found.arrays, {{}, 1, batch.samples, weight, scale * found.loss, trainer.Terms()}, turn,
           scale);
  });
  if (absl::IsFailedPrecondition(status)) trainer.RefuseGradients(turn.step);
  OrRefuse(status);
  for (const auto& [name, statistic] : found.statistics) state_.weights[name] = statistic.Clone();
  return found.loss;
}

void Learner::Apply(const NamedTensors& gradients, Turn turn) {
  Require(gathered_.samples == 0,
          "batches are gathered for this step, and gradients from outside cannot join them.");
  HandTo(nullptr);
  Gather(gradients, {{}, 1, 0, 1}, turn, 1);
}

Updater& Learner::UpdaterFor(const NamedTensors& gradients) {
  const auto keys = std::views::keys(gradients);
  for (const auto& [names, updater] : updaters_) {
    if (std::ranges::equal(names, keys)) return *updater;
  }
  const std::vector<std::string> names(keys.begin(), keys.end());
  auto updater = std::make_unique<Updater>(model_, names, setup_, options_);
  if (updaters_.size() == kMostUpdaters) updaters_.erase(updaters_.begin());
  return *(updaters_[names] = std::move(updater));
}

void Learner::Gather(const NamedTensors& gradients, const Gathered& added, Turn turn,
                     double scale) {
  if (gathered_.batches == 0 && turn.updates) return Update(gradients, 1, turn);
  Require(gathered_.batches == 0 ||
              std::ranges::equal(std::views::keys(gradients), std::views::keys(gathered_.sums)),
          "these gradients are for other weights than those that are gathered for this step.");
  Updater& updater = UpdaterFor(gradients);
  const NamedTensors sums = updater.Add(gathered_.sums, gradients, scale);
  const double weight = gathered_.weight + added.weight;
  if (turn.updates) return Update(sums, weight > 0 ? 1 / weight : 1, turn);
  updater.KeepSums(gathered_.sums);
  ++gathered_.batches;
  gathered_.samples += added.samples;
  gathered_.weight = weight;
  gathered_.loss += added.loss;
  for (const auto& [name, term] : added.terms) gathered_.terms[name] += scale * term;
}

Lesson Learner::Finish(Turn turn) {
  const bool has_loss = gathered_.weight > 0;
  const double scale = has_loss ? 1 / gathered_.weight : 1;
  Lesson lesson{gathered_.loss * scale, gathered_.samples, has_loss, gathered_.terms};
  for (auto& [name, term] : lesson.terms) term *= scale;
  HandTo(nullptr);
  Update(gathered_.sums, scale, turn);
  return lesson;
}

// From here on, not all weights need take every step.
void Learner::CountStepsApart(Turn turn) {
  if (!state_.steps.empty()) return;
  for (const auto& [name, tensor] : state_.weights) state_.steps[name] = turn.step - 1;
}

void Learner::Update(const NamedTensors& gradients, double scale, Turn turn) {
  Updater& updater = UpdaterFor(gradients);
  std::optional<TrainedState> before;
  if (state_.steps.empty()) before = state_;
  CountStepsApart(turn);
  const absl::Status status = Guarded([&] { updater.Update(gradients, scale, turn.rate, state_); });
  if (!status.ok() && before) state_ = *std::move(before);
  OrRefuse(status);
  gathered_ = {};
}

int64_t Learner::Score(const NamedTensors& arrays, int64_t first, ScoreSums& scores) {
  const Batch batch = Check(arrays);
  TrainerFor(batch).Score(batch, first, scores);
  return batch.samples;
}

const TrainedState& Learner::State() {
  if (holder_ != nullptr) holder_->Report(state_);
  return state_;
}

Snapshot Learner::TakeSnapshot(int64_t steps, int64_t epochs) {
  TrainedState state = State();
  state.weights = Cloned(std::move(state.weights));
  if (!StoredTrainingOf(model_)) state.optimizer.clear();
  for (auto& [name, tensors] : state.optimizer) tensors = Cloned(std::move(tensors));
  return {TrainedGraph(model_, setup_, state, steps, epochs), state.weights};
}

void Learner::Restore(const TrainedState& state, const Gathered& gathered) {
  Trainer* const holder = holder_;
  HandTo(nullptr);
  for (const auto& [name, tensor] : state.weights) state_.weights[name] = tensor.Clone();
  for (const auto& [name, tensors] : state.optimizer) state_.optimizer[name] = Cloned(tensors);
  state_.steps = state.steps;
  gathered_ = gathered;
  gathered_.sums = Cloned(gathered.sums);
  trains_others_ = false;
  HandTo(holder);
}

}  // namespace flatgrad::runtime
