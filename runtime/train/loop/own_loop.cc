#include "runtime/train/loop/own_loop.h"

#include "base/joined.h"
#include "base/refusal.h"
#include "runtime/train/records/checkpoint_model.h"
#include "runtime/train/records/checksums.h"
#include "runtime/train/tuning/fine_tuning.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// A model that has trained differs from the one that it was only in its modes.
std::string NodesOf(Graph model) {
  SwitchOffTrainingModes(model);
  return FingerprintOfNodes(model);
}

void RequireSameModel(const Checkpoint& checkpoint, const Graph& model) {
  constexpr char kWayOut[] = " To start anew from its weights, give it to --weights.";
  const auto nodes = checkpoint.facts.find("nodes");
  Require(checkpoint.model
              ? NodesOf(*checkpoint.model) == NodesOf(model)
              : nodes != checkpoint.facts.end() && nodes->second == FingerprintOfNodes(model),
          "it is from another model, or from this one with another loss.", kWayOut);
  if (!checkpoint.model) return;
  const std::vector<const Leaf*> leaves = IndexLeaves(model);
  const std::vector<bool> is_read = model.Ancestors(Joined(model.outputs, model.losses));
  for (const Leaf& theirs : checkpoint.model->leaves) {
    const std::string& name = checkpoint.model->NameOf(theirs.value);
    const ValueId value = model.Find(name);
    if (!theirs.data || value == kNoValue || !is_read[value]) continue;
    Require(checkpoint.state.weights.contains(name) ||
                (leaves[value] != nullptr && leaves[value]->data.Identical(theirs.data)),
            "it is from a model with other values for ", Quoted(name), ", which did not train.",
            kWayOut);
  }
}

std::shared_ptr<const Graph> StartingModel(Graph model, const TrainOptions& options,
                                           const Checkpoint* checkpoint) {
  KeepTrainable(model, options.train);
  if (checkpoint != nullptr) {
    RequireSameModel(*checkpoint, model);
    TakeWeights(*checkpoint, model);
    // The checkpoint counts its steps from there.
    const auto stored = checkpoint->model ? StoredTrainingOf(*checkpoint->model) : std::nullopt;
    if (stored) StoreTraining(*stored, model);
  }
  return std::make_shared<Graph>(std::move(model));
}

StoredTraining SetUpOf(const Graph& model, const TrainOptions& options,
                       const Checkpoint* checkpoint) {
  StoredTraining setup = ChooseOptimizer(StoredTrainingOf(model), options.optimizer);
  if (checkpoint != nullptr && checkpoint->facts.contains(kOptimizerFact)) {
    const std::string& theirs = checkpoint->facts.at(kOptimizerFact);
    Require(theirs == setup.optimizer.name, "it has the state of the optimizer ", Quoted(theirs),
            ", and this trainer has ", Quoted(setup.optimizer.name), ".");
  }
  return setup;
}

std::optional<double> MeasuredRateOf(const Graph& model, const TrainOptions& options,
                                     const Checkpoint* checkpoint) {
  if (!MayFineTune(model, options)) return 0;
  if (checkpoint == nullptr || !checkpoint->facts.contains(kFineTuningFact)) return std::nullopt;
  return FineTuningFromText(checkpoint->facts.at(kFineTuningFact)).rate;
}

}  // namespace

OwnLoop::OwnLoop(Graph model, TrainOptions options, const Checkpoint* checkpoint)
    : options_(std::move(options)),
      model_(StartingModel(std::move(model), options_, checkpoint)),
      setup_(SetUpOf(*model_, options_, checkpoint)),
      learner_(*model_, setup_, options_, warnings_),
      place_(checkpoint != nullptr ? checkpoint->place : RunPlace()),
      measured_rate_(MeasuredRateOf(*model_, options_, checkpoint)),
      rate_(RateFor(measured_rate_.value_or(0))) {
  const RateSchedule& schedule = options_.optimizer.schedule;
  Require(schedule.period || (schedule.kind != "step" && !SpansTheRun(schedule)),
          "a trainer knows of no end, so its schedule needs decay_steps, or decay_epochs if it is "
          "told when each epoch ends.");
  // To refuse bad names now.
  ChooseTrainable(*model_, options_.train, options_.freeze);
  if (!options_.losses.empty()) ChooseLosses(*model_, options_.losses);
  ValuesByGlob(*model_, Joined(setup_.optimizer.rates, setup_.optimizer.weight_decays), 0);
  if (checkpoint == nullptr) return;
  learner_.Restore(checkpoint->state, checkpoint->gathered);
  // A run starts each epoch's record afresh.
  if (place_.now.samples == 0 && place_.now.rate == 0 && !place_.epochs.empty()) {
    place_.now.rate = place_.epochs.back().rate;
  }
}

RunRate OwnLoop::RateFor(double measured) const {
  OptimizerSettings settings = setup_.optimizer;
  if (measured > 0) settings.rate = measured;
  return {std::move(settings),
          ContinuesSchedule(options_.optimizer) ? Elapsed{setup_.steps, setup_.epochs} : Elapsed(),
          place_};
}

Learner::Turn OwnLoop::TurnFor(const StepSettings& settings, const RunRate& rate) const {
  const bool updates =
      settings.updates.value_or(learner_.gathered().batches + 1 >= options_.accumulate);
  return {place_.now.step + 1, settings.rate ? *settings.rate : updates ? rate.Next() : 0, updates};
}

void OwnLoop::Count(Learner::Turn turn) {
  if (!turn.updates) return;
  place_.now.step = turn.step;
  place_.now.rate = turn.rate;
}

double OwnLoop::Step(const NamedTensors& batch, const StepSettings& settings) {
  Warnings of_measuring;
  std::optional<double> measured;  // A step that fails settles nothing.
  if (!measured_rate_ && !settings.rate) {
    measured = MeasureRate(*model_, batch, options_, of_measuring);
  }
  const Learner::Turn turn =
      measured ? TurnFor(settings, RateFor(*measured)) : TurnFor(settings, rate_);
  const Lesson lesson = learner_.Learn(batch, turn);
  if (measured) {
    measured_rate_ = measured;
    rate_ = RateFor(*measured);
    warnings_ = Joined(std::move(warnings_), of_measuring);
  }
  Count(turn);
  if (lesson.has_loss) {
    TrainProgress& now = place_.now;
    now.samples += lesson.samples;
    now.loss += (lesson.loss - now.loss) * static_cast<double>(lesson.samples) /
                static_cast<double>(now.samples);
  }
  return lesson.loss;
}

void OwnLoop::Apply(const NamedTensors& gradients, const StepSettings& settings) {
  if (!outside_) outside_.emplace(*model_, options_);
  const Learner::Turn turn = TurnFor(settings, rate_);
  learner_.Apply(outside_->Check(gradients), turn);
  Count(turn);
}

void OwnLoop::EndEpoch(std::optional<double> validation_loss) {
  TrainProgress& now = place_.now;
  Require(validation_loss || now.samples > 0 || setup_.optimizer.schedule.kind != "plateau",
          "no batch of this epoch has had a loss, so the plateau schedule needs to be given one.");
  now.validation_loss = validation_loss;
  place_.epochs.push_back(now);
  now = {.epoch = now.epoch + 1, .step = now.step, .rate = now.rate};
  rate_.EndEpoch();
}

Checkpoint OwnLoop::ToCheckpoint() {
  RunFacts facts = {{kOfOwnLoop, "yes"},
                    {kOptimizerFact, setup_.optimizer.name},
                    {"optimizer settings", Describe(setup_.optimizer)}};
  if (measured_rate_) facts[kFineTuningFact] = ToText({*measured_rate_, /*batch=*/1});
  return {std::move(facts),    place_, learner_.State(), {},
          learner_.gathered(), model_, options_.kept};
}

}  // namespace flatgrad::runtime
