#include "flatgrad/training.h"

#include "absl/cleanup/cleanup.h"
#include "api/cpp/messages.h"
#include "api/cpp/model_state.h"
#include "api/cpp/train_options.h"
#include "graph/trimming.h"
#include "io/data/inputs/training_data.h"
#include "io/data/samples/sources.h"
#include "io/runs/run_files.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/peers/peers.h"
#include "runtime/train/train.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/values/choose_values.h"

namespace flatgrad {
namespace {

using runtime::Dataset;

// Samples in memory, or in files.
struct Supply {
  const Arrays* arrays = nullptr;
  std::vector<std::string> paths;
};

struct Job {
  Supply data;
  Supply validation;
  runtime::LossRequest loss;
  DataOptions files;
  TrainOptions train;
  bool joins_mpi = false;
};

Job ReadJob(const Arrays& data, const Options& options) {
  Job job;
  api::OptionReader reader(options);
  if (!reader.Read("data", job.data.paths)) job.data.arrays = &data;
  Require(data.empty() || job.data.arrays != nullptr, "give the data as arrays or as files.");
  const auto validation = options.find("validate");
  if (validation != options.end() && validation->second.get<Arrays>() != nullptr) {
    reader.Read("validate", job.validation.arrays);
  } else {
    reader.Read("validate", job.validation.paths);
  }
  reader.Read("attach", job.loss.attach);
  reader.Read("to", job.loss.output);
  reader.Read("labels", job.loss.labels);
  reader.Read("mpi", job.joins_mpi);
  api::ReadStepOptions(reader, job.train);
  api::ReadRunOptions(reader, job.train);
  job.files = api::ReadDataOptions(reader);
  reader.Finish();
  job.files.split = runtime::ValidationSplit::Of(job.train);
  job.loss.losses = job.train.losses;
  job.loss.seed = job.train.seed;
  Require(job.loss.attach.empty() || job.loss.losses.empty(), "give either a loss or \"attach\".");
  return job;
}

// It adds any loss to `graph`. This and the next add what they read to `files`.
runtime::TrainingData OpenData(Graph& graph, const Job& job, JobFiles& files,
                               runtime::Warnings* warnings) {
  const runtime::LossRequest& loss = job.loss;
  if (job.data.arrays == nullptr) {
    if constexpr (!Keeps("data")) RefuseLeftOut("the code for data files", "data");
    const runtime::Sources sources = runtime::FindTrainingSources(graph, job.data.paths, loss);
    runtime::ReadsSources(sources, files);
    return runtime::OpenTrainingData(graph, sources, loss, job.files, runtime::SessionEvaluator(),
                                     warnings);
  }
  const NamedTensors arrays = api::Borrowed(*job.data.arrays, "input");
  if (!loss.attach.empty()) {
    runtime::AttachLoss(
        graph,
        {loss.attach, runtime::ChooseOneOutput(graph, loss.output, runtime::SessionEvaluator()),
         loss.labels},
        arrays, runtime::SessionEvaluator());
  }
  std::vector<ValueId> losses = runtime::ChooseLosses(graph, loss.losses);
  return {Dataset(graph, losses, arrays, warnings), losses};
}

std::optional<Dataset> OpenValidation(const Graph& graph, absl::Span<const ValueId> losses,
                                      const Job& job, JobFiles& files,
                                      runtime::Warnings* warnings) {
  const Supply& supply = job.validation;
  if (supply.arrays != nullptr) {
    return Dataset(graph, losses, api::Borrowed(*supply.arrays, "input"), warnings);
  }
  if (supply.paths.empty()) return std::nullopt;
  if constexpr (!Keeps("data")) RefuseLeftOut("the code for data files", "data");
  const runtime::Sources sources = runtime::FindInputSources(graph, supply.paths);
  runtime::ReadsSources(sources, files);
  return runtime::OpenValidationData(graph, losses, sources, job.files, runtime::SessionEvaluator(),
                                     warnings);
}

Progress ProgressOf(const TrainProgress& now, bool epoch_done) {
  return {epoch_done,  now.epoch,           now.step,    now.samples, now.loss, now.rate,
          now.seconds, now.validation_loss, now.accuracy};
}

TrainResult Perform(const api::ModelState& model, Job job, std::optional<Model>* unfinished) {
  Graph graph = model.graph;
  api::Heritage heritage = model.heritage;
  runtime::Warnings warnings;
  absl::Cleanup on_error = [&] { model.warnings.Add(warnings); };
  const runtime::TrainingData opened = OpenData(graph, job, heritage.files, &warnings);
  const std::optional<Dataset> validation = About("validate", [&] {
    return OpenValidation(graph, opened.losses, job, heritage.files, &warnings);
  });
  TrainOptions& train = job.train;
  if (train.peers == nullptr || train.peers->rank() == 0) {
    JobFiles files = heritage.files;
    for (const std::string& path : {train.checkpoint, train.metrics, train.report})
      files.Writes(path);
  }

  const auto model_of = [&](Graph trained) {
    heritage.changed = api::ModelState::Of(api::WithNewWeights(model, trained)).heritage.changed;
    return api::MakeModel(std::move(trained), heritage);
  };
  if (unfinished != nullptr) {
    train.on_abandoned = [&](const Graph& trained) { *unfinished = model_of(trained); };
  }
  std::string settings;
  train.on_warning = [&](const std::string& warning) { warnings.push_back(warning); };
  train.on_start = [&](const TrainStart& start) {
    settings = start.fine_tuning.empty()
                   ? absl::StrCat(start.optimizer, ", batch ", start.batch)
                   : "adam, chosen for a pretrained model: " + start.fine_tuning;
  };
  runtime::RunFiles records({train.metrics, train.report, train.checkpoint}, train.peers);
  TrainOutcome trained = OrRefuse(runtime::Train(
      std::move(graph), opened.data, validation ? &*validation : nullptr, train, records));
  std::move(on_error).Cancel();
  if (!trained.failure.ok()) {
    warnings.push_back(
        absl::StrCat("training ended after step ", trained.steps, ": ", trained.failure.message()));
  }
  TrainResult result{
      .model = model_of(std::move(trained.graph)),
      .best_epoch = trained.best_epoch,
      .stopped = trained.end == TrainEnd::kStopped || !trained.failure.ok(),
      .warnings = api::InOptionWords(warnings),
      .settings = std::move(settings),
      .failure = {trained.failure.code(), api::InOptionWords(trained.failure.message())}};
  for (const TrainProgress& epoch : trained.epochs)
    result.epochs.push_back(ProgressOf(epoch, true));
  return result;
}

TrainResult PerformOnAllRanks(const api::ModelState& model, Job job,
                              std::optional<Model>* unfinished) {
  absl::StatusOr<TrainResult> result;
  const absl::Status status = WithMpi([&](Peers* peers) {
    job.train.peers = peers;
    result = api::Entry([&] { return Perform(model, job, unfinished); });
    return result.ok() ? result->failure : result.status();
  });
  if (!result.ok()) OrRefuse(status);
  return *std::move(result);
}

}  // namespace

absl::StatusOr<TrainResult> Train(const Model& model, const Arrays& data, const Options& options,
                                  const std::function<bool(const Progress&)>& callback,
                                  std::optional<Model>* unfinished) {
  return api::Entry([&] {
    const api::ModelState& state = api::ModelState::Of(model);
    Job job = ReadJob(data, options);
    absl::Status thrown;
    const auto report = [&](bool epoch_done, const TrainProgress& now) {
      bool goes_on = false;
      if (!thrown.ok()) return goes_on;
      thrown = Guarded([&] {
        api::RefusingExceptions([&] { goes_on = callback(ProgressOf(now, epoch_done)); });
      });
      return goes_on;
    };
    if (callback) {
      job.train.on_step = std::bind_front(report, false);
      job.train.on_epoch = std::bind_front(report, true);
    }
    TrainResult result = (job.joins_mpi ? PerformOnAllRanks : Perform)(state, job, unfinished);
    if (thrown.ok()) return result;
    if (unfinished != nullptr) *unfinished = result.model;
    state.warnings.Add(result.warnings);
    throw Refusal{thrown};
  });
}

}  // namespace flatgrad
