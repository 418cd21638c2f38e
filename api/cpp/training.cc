#include "api/cpp/asking.h"
#include "api/cpp/jobs.h"
#include "api/cpp/saving.h"
#include "api/cpp/training_models.h"
#include "io/data/inputs/perceptron_training.h"
#include "runtime/peers/peers.h"
#include "runtime/train/data/trials.h"
#include "runtime/train/train.h"

namespace flatgrad {
namespace api {
namespace {

Progress ProgressOf(const TrainProgress& now, bool epoch_done, int64_t epochs) {
  return {epoch_done,  now.epoch,           now.step,     now.samples,   now.loss, now.rate,
          now.seconds, now.validation_loss, now.accuracy, now.step_loss, epochs,   now.part,
          {},          now.metrics};
}

}  // namespace

absl::StatusOr<Model> NoModel() {
  return Entry([] { return MakeModel({}); });
}

void ReportProgress(const std::function<bool(Progress)>& report, TrainOptions& options) {
  options.on_step = [report, &options](const TrainProgress& now) {
    return report(ProgressOf(now, false, options.epochs));
  };
  options.on_epoch = [report, &options](const TrainProgress& now) {
    return report(ProgressOf(now, true, options.epochs));
  };
}

TrainingJob::TrainingJob(Job& job, const Settings& settings, Peers* peers)
    : options(settings.train),
      job_(job),
      settings_(settings),
      evaluator_(runtime::TrialsFor(options)) {
  options.peers = peers;
  options.batch = settings.job.batch.value_or(options.batch);
  options.epochs = settings.job.epochs.value_or(options.epochs);
  options.batch_is_default = !settings.job.batch;
  const runtime::RunPaths& records = settings.records;
  for (const std::string& path : {records.checkpoint, records.metrics, records.report}) {
    if (OrAlone(peers).rank() == 0) job.heritage.files.Writes(path);
  }
  DataOptions reading = settings.data;
  reading.split = runtime::ValidationSplit::Of(options);
  OpenData(reading);
  About("--validate", [&] { OpenValidation(reading); });
  job.ShowWarnings();
}

void TrainingJob::OpenData(const DataOptions& reading) {
  const bool builds = job_.lacks_model();
  if (const Batches* batches = settings_.job.data.batches) {
    const std::optional<NamedTensors> first = batches_.emplace(*batches).At(1, 0);
    Require(first.has_value(), "the data has no batch.");
    LossesOnArrays(job_, settings_, *first, evaluator_);
    if (settings_.job.batch && !settings_.job.validation.is_given()) {
      job_.warnings.emplace_back("--batch has no effect on data that comes as whole batches.");
    }
    return;
  }
  data_ =
      OpenLabelled(job_, settings_, runtime::Use::kTraining, {reading, evaluator_, job_.warnings});
  if (!builds) return;
  RequireDataFiles();
  const auto train = [](Graph graph, const runtime::Dataset& data, const TrainOptions& trial) {
    runtime::RunFiles none({}, nullptr);
    return OrRefuse(runtime::Train(std::move(graph), data, nullptr, trial, none)).graph;
  };
  runtime::ChoosePerceptronTraining(job_.graph, *data_, settings_.job.epochs.has_value(), options,
                                    train, evaluator_);
}

void TrainingJob::OpenValidation(const DataOptions& reading) {
  const Supply& supply = settings_.job.validation;
  const std::vector<ValueId> losses =
      data_ ? data_->losses : runtime::ChooseLosses(job_.graph, options.losses);
  if (supply.batches != nullptr) {
    validation_batches_.emplace(*supply.batches);
  } else if (supply.arrays != nullptr) {
    validation_.emplace(job_.graph, losses, Borrowed(*supply.arrays, "input"), &job_.warnings,
                        evaluator_);
  } else if (supply.is_given()) {
    RequireDataFiles();
    validation_ = runtime::OpenValidationData(job_.graph, losses, FindSupplied(job_, supply),
                                              {reading, evaluator_, job_.warnings});
  }
}

absl::StatusOr<TrainOutcome> TrainingJob::Run() {
  options.on_warning = [this](const std::string& warning) {
    job_.warnings.push_back(warning);
    job_.ShowWarnings();
  };
  const std::string& checkpoint = settings_.records.checkpoint;
  runtime::RunFiles files(settings_.records, options.peers,
                          checkpoint.empty()
                              ? Privacy::kUsual
                              : PrivacyOfModel(job_.graph, job_.heritage.files, checkpoint));
  const runtime::RunData data = batches_ ? runtime::RunData(*batches_) : data_->data;
  const runtime::RunData held_out = validation_batches_ ? runtime::RunData(*validation_batches_)
                                    : validation_       ? &*validation_
                                                        : nullptr;
  return runtime::Train(std::move(job_.graph), data, held_out, options, files);
}

namespace {

// What Train's caller gives and gets, beside its options and its result.
struct Caller {
  const std::function<bool(const Progress&)>& callback;
  std::optional<Model>* unfinished;
  std::optional<FailedStep>* failed;
  absl::Status thrown;  // By the callback.
};

// It keeps the run's inputs, and not its outputs.
Heritage HeritageAfter(const ModelJob& job) {
  Heritage heritage = job.heritage;
  heritage.files = {};
  for (const std::string& path : job.heritage.files.inputs()) heritage.files.Reads(path);
  return heritage;
}

Model TrainedModel(const ModelJob& job, Graph graph) {
  return MakeModel({std::move(graph), HeritageAfter(job)}, job.model);
}

// Gives `now` a model that `make` makes, for as long as the callback runs.
bool CallBack(Caller& caller, Progress now, const std::function<Model()>& make) {
  const auto maker = std::make_shared<const std::function<Model()>*>(&make);
  now.model = [weak = std::weak_ptr(maker)] {
    return Entry([&] {
      const auto held = weak.lock();
      Require(held != nullptr, "a Progress has a model only while its callback runs.");
      return (**held)();
    });
  };
  bool goes_on = false;
  if (!caller.thrown.ok()) return goes_on;
  caller.thrown = Guarded([&] { RefusingExceptions([&] { goes_on = caller.callback(now); }); });
  return goes_on;
}

TrainResult Perform(const Model& model, const Settings& settings, Peers* peers, Caller& caller) {
  ModelJob job(model);
  job.AddAdapter(settings);
  TrainingJob training(job, settings, peers);
  TrainOptions& options = training.options;
  if (caller.unfinished != nullptr) {
    options.on_abandoned = [&](const Graph& graph) {
      *caller.unfinished = TrainedModel(job, graph);
    };
  }
  if (caller.failed != nullptr) {
    options.on_non_finite = [&](const Graph& graph, const NamedTensors& batch) {
      *caller.failed = MakeFailedStep(graph, batch, HeritageAfter(job));
    };
  }
  std::string chosen;
  Snapshots snapshots;
  std::function<Model()> make_model;
  options.on_start = [&](const TrainStart& start) {
    chosen = !start.fine_tuning.empty()
                 ? "adam, chosen for a pretrained model: " + start.fine_tuning
             : start.samples > 0 ? absl::StrCat(start.optimizer, ", batch ", start.batch)
                                 : start.optimizer;
    make_model = [&, take = start.snapshot] {
      return snapshots.Make(take(), job.model, HeritageAfter(job));
    };
  };
  if (caller.callback) {
    ReportProgress([&](Progress now) { return CallBack(caller, std::move(now), make_model); },
                   options);
  }
  TrainOutcome trained = OrRefuse(training.Run());
  if (!trained.failure.ok()) {
    job.warnings.push_back(
        absl::StrCat("training ended after step ", trained.steps, ": ", trained.failure.message()));
  }
  TrainResult result{.model = TrainedModel(job, std::move(trained.graph)),
                     .best_epoch = trained.best_epoch,
                     .stopped = trained.end == TrainEnd::kStopped || !trained.failure.ok(),
                     .warnings = InOptionWords(std::exchange(job.warnings, {})),
                     .settings = std::move(chosen),
                     .failure = {trained.failure.code(), InOptionWords(trained.failure.message())}};
  for (const TrainProgress& epoch : trained.epochs)
    result.epochs.push_back(ProgressOf(epoch, true, options.epochs));
  return result;
}

TrainResult PerformOnAllRanks(const Model& model, const Settings& settings, Caller& caller) {
  absl::StatusOr<TrainResult> result;
  const absl::Status status = WithMpi([&](Peers* peers) {
    result = Entry([&] { return Perform(model, settings, peers, caller); });
    return result.ok() ? result->failure : result.status();
  });
  if (!result.ok()) OrRefuse(status);
  return *std::move(result);
}

}  // namespace
}  // namespace api

absl::StatusOr<TrainResult> Train(const Model& model, const Arrays& data, const Options& options,
                                  const std::function<bool(const Progress&)>& callback,
                                  std::optional<Model>* unfinished,
                                  std::optional<FailedStep>* failed) {
  return api::Entry([&] {
    api::Settings settings(options, api::kTrain);
    settings.job.data.OrElse(data, "data");
    api::Caller caller{callback, unfinished, failed};
    TrainResult result = api::OnThreads(settings.call.threads, [&] {
      return settings.job.joins_mpi ? api::PerformOnAllRanks(model, settings, caller)
                                    : api::Perform(model, settings, nullptr, caller);
    });
    if (caller.thrown.ok()) return result;
    if (unfinished != nullptr) *unfinished = result.model;
    api::ModelState::Of(model).warnings.Add(result.warnings);
    throw Refusal{caller.thrown};
  });
}

absl::StatusOr<TrainResult> TrainPerceptron(const Options& options,
                                            const std::function<bool(const Progress&)>& callback,
                                            std::optional<Model>* unfinished,
                                            std::optional<FailedStep>* failed) {
  const absl::StatusOr<Model> none = api::NoModel();
  return none.ok() ? Train(*none, {}, options, callback, unfinished, failed) : none.status();
}

}  // namespace flatgrad
