#include "api/cpp/asking.h"
#include "api/cpp/jobs.h"
#include "api/cpp/model_state.h"
#include "api/cpp/no_model.h"
#include "io/data/inputs/perceptron_training.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/peers/peers.h"
#include "runtime/train/train.h"

namespace flatgrad {
namespace api {
namespace {

Progress ProgressOf(const TrainProgress& now, bool epoch_done) {
  return {epoch_done,  now.epoch,           now.step,    now.samples, now.loss, now.rate,
          now.seconds, now.validation_loss, now.accuracy};
}

}  // namespace

absl::StatusOr<Model> NoModel() {
  return Entry([] { return MakeModel({}); });
}

void ReportProgress(const std::function<bool(const Progress&)>& report, TrainOptions& options) {
  options.on_step = [report](const TrainProgress& now) { return report(ProgressOf(now, false)); };
  options.on_epoch = [report](const TrainProgress& now) { return report(ProgressOf(now, true)); };
}

TrainingJob::TrainingJob(Job& job, const Settings& settings, Peers* peers)
    : options(settings.train), job_(job), settings_(settings) {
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
  const runtime::SessionEvaluator evaluator(0, {.max_iterations = options.max_iterations});
  data_ =
      OpenLabelled(job_, settings_, runtime::Use::kTraining, {reading, evaluator, job_.warnings});
  if (!builds) return;
  RequireDataFiles();
  const auto train = [](Graph graph, const runtime::Dataset& data, const TrainOptions& trial) {
    runtime::RunFiles none({}, nullptr);
    return OrRefuse(runtime::Train(std::move(graph), data, nullptr, trial, none)).graph;
  };
  runtime::ChoosePerceptronTraining(job_.graph, *data_, settings_.job.epochs.has_value(), options,
                                    train, evaluator);
}

void TrainingJob::OpenValidation(const DataOptions& reading) {
  const Supply& supply = settings_.job.validation;
  if (supply.arrays != nullptr) {
    validation_.emplace(job_.graph, data_->losses, Borrowed(*supply.arrays, "input"),
                        &job_.warnings);
  } else if (supply.is_given()) {
    RequireDataFiles();
    validation_ =
        runtime::OpenValidationData(job_.graph, data_->losses, FindSupplied(job_, supply),
                                    {reading, runtime::SessionEvaluator(), job_.warnings});
  }
}

absl::StatusOr<TrainOutcome> TrainingJob::Run() {
  options.on_warning = [this](const std::string& warning) {
    job_.warnings.push_back(warning);
    job_.ShowWarnings();
  };
  runtime::RunFiles files(settings_.records, options.peers);
  return runtime::Train(std::move(job_.graph), data_->data, validation_ ? &*validation_ : nullptr,
                        options, files);
}

namespace {

Model TrainedModel(const ModelJob& job, Graph graph) {
  Job trained{std::move(graph), job.heritage};
  trained.heritage.files = {};  // It keeps the run's inputs, and not its outputs.
  for (const std::string& path : job.heritage.files.inputs()) trained.heritage.files.Reads(path);
  return MakeModel(std::move(trained), job.model);
}

TrainResult Perform(const Model& model, const Settings& settings, Peers* peers,
                    std::optional<Model>* unfinished) {
  ModelJob job(model);
  TrainingJob training(job, settings, peers);
  if (unfinished != nullptr) {
    training.options.on_abandoned = [&](const Graph& graph) {
      *unfinished = TrainedModel(job, graph);
    };
  }
  std::string chosen;
  training.options.on_start = [&](const TrainStart& start) {
    chosen = start.fine_tuning.empty()
                 ? absl::StrCat(start.optimizer, ", batch ", start.batch)
                 : "adam, chosen for a pretrained model: " + start.fine_tuning;
  };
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
    result.epochs.push_back(ProgressOf(epoch, true));
  return result;
}

TrainResult PerformOnAllRanks(const Model& model, const Settings& settings,
                              std::optional<Model>* unfinished) {
  absl::StatusOr<TrainResult> result;
  const absl::Status status = WithMpi([&](Peers* peers) {
    result = Entry([&] { return Perform(model, settings, peers, unfinished); });
    return result.ok() ? result->failure : result.status();
  });
  if (!result.ok()) OrRefuse(status);
  return *std::move(result);
}

}  // namespace
}  // namespace api

absl::StatusOr<TrainResult> Train(const Model& model, const Arrays& data, const Options& options,
                                  const std::function<bool(const Progress&)>& callback,
                                  std::optional<Model>* unfinished) {
  return api::Entry([&] {
    api::Settings settings(options, api::kTrain);
    settings.job.data.OrElse(data, "data");
    absl::Status thrown;
    const auto report = [&](const Progress& now) {
      bool goes_on = false;
      if (!thrown.ok()) return goes_on;
      thrown = Guarded([&] { api::RefusingExceptions([&] { goes_on = callback(now); }); });
      return goes_on;
    };
    if (callback) api::ReportProgress(report, settings.train);
    TrainResult result = api::OnThreads(settings.call.threads, [&] {
      return settings.job.joins_mpi ? api::PerformOnAllRanks(model, settings, unfinished)
                                    : api::Perform(model, settings, nullptr, unfinished);
    });
    if (thrown.ok()) return result;
    if (unfinished != nullptr) *unfinished = result.model;
    api::ModelState::Of(model).warnings.Add(result.warnings);
    throw Refusal{thrown};
  });
}

absl::StatusOr<TrainResult> TrainPerceptron(const Options& options,
                                            const std::function<bool(const Progress&)>& callback,
                                            std::optional<Model>* unfinished) {
  const absl::StatusOr<Model> none = api::NoModel();
  return none.ok() ? Train(*none, {}, options, callback, unfinished) : none.status();
}

}  // namespace flatgrad
