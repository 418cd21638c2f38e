
#include "api/command/listing.h"
#include "api/command/train_rescue.h"
#include "api/command/verb_job.h"
#include "api/cpp/jobs.h"
#include "api/cpp/saving.h"
#include "io/files/output_file.h"
#include "io/files/paths.h"
#include "runtime/peers/peers.h"

namespace flatgrad::api {
namespace {

std::string LinesOfStart(const TrainStart& start, const TrainOptions& options,
                         const std::string& checkpoint) {
  std::string text =
      absl::StrCat("training ", WithCommas(start.weights), " weights on ",
                   start.samples == 1 ? "one batch" : WithCommas(start.samples) + " samples");
  if (options.validation_split > 0)
    absl::StrAppend(&text, ", with ", WithCommas(start.validation_samples), " held out");
  if (start.slice_size > 0)
    absl::StrAppend(&text, ", in slices of the model's fixed batch of ", start.slice_size);
  if (options.peers != nullptr) absl::StrAppend(&text, ", on ", options.peers->size(), " ranks");
  absl::StrAppend(&text, " (", start.optimizer, ")\n");
  if (!start.fine_tuning.empty()) {
    absl::StrAppend(&text, "chosen for a pretrained model: ", start.fine_tuning, "\n");
  }
  if (start.resumed_steps > 0) {
    absl::StrAppend(&text, "resuming from ", checkpoint, " after step ",
                    WithCommas(start.resumed_steps), "\n");
  }
  return text;
}

std::string LinesOfEnd(const TrainOutcome& result, const Settings& settings) {
  const std::string& checkpoint = settings.records.checkpoint;
  if (result.end == TrainEnd::kStopped) {
    return absl::StrCat("stopped after step ", WithCommas(result.steps),
                        checkpoint.empty() ? "" : "; the same command resumes from ", checkpoint,
                        "\n");
  }
  std::string text;
  if (!result.failure.ok())
    text = absl::StrCat("ended after step ", WithCommas(result.steps), "\n");
  if (result.end == TrainEnd::kOutOfPatience) {
    absl::StrAppend(&text, "stopping early: no epoch has been better than epoch ",
                    result.best_epoch, "\n");
  }
  if (settings.train.keep_best && result.best_epoch > 0)
    absl::StrAppend(&text, "keeping the weights of epoch ", result.best_epoch, "\n");
  return text;
}

// What a message about the model starts with.
std::string Lead(const VerbJob& job) { return job.name.empty() ? "" : job.name + ": "; }

// Saves the model, and refuses with any failure of the run or of the saving.
void Deliver(const VerbJob& job, const TrainOutcome& result, const std::string& replay) {
  const std::string& path = job.settings.command.written;
  const JobFiles& files = job.heritage.files;
  // Half a run replaces no earlier result.
  const bool is_aside = result.end == TrainEnd::kCutShort && IsFile(path);
  const absl::Status saved = is_aside
                                 ? absl::OkStatus()
                                 : Guarded([&] { job.warn(SaveModel(result.graph, path, files)); });
  if (saved.ok() && result.failure.ok()) return;

  std::string message;
  if (!result.failure.ok()) message = absl::StrCat(Lead(job), result.failure.message(), replay);
  if (!saved.ok()) absl::StrAppend(&message, message.empty() ? "" : "\n", saved.message());
  const char* tag = result.end == TrainEnd::kCutShort ? "unfinished" : "rescued";
  absl::StrAppend(&message, is_aside || !saved.ok() ? SaveAside(result.graph, path, files, tag)
                                                    : "\nThe model is saved as " + path);
  RefuseWith(result.failure.ok() ? saved.code() : result.failure.code(), message);
}

TrainEnd TrainAndSave(const Invocation& invocation, TrainingWatcher& watcher, Peers* peers) {
  VerbJob job(invocation);
  const std::string& path = job.settings.command.written;
  const std::string& checkpoint = job.settings.records.checkpoint;
  const JobFiles& files = job.heritage.files;
  const bool writes = OrAlone(peers).rank() == 0;
  if (writes) job.CheckSavable();
  TrainingJob training(job, job.settings, peers);
  // The data may have given the model a new head.
  if (writes && NamesTfliteFile(path)) RequireSavable(job.graph, path);
  job.warn(WarningsOfSaving(job.graph, path));
  watcher.OnDataOpen(IsSameFile(path, "/dev/stdout"));
  watcher.OnLines(training.summary());

  TrainOptions& options = training.options;
  options.on_start = [&](const TrainStart& start) {
    watcher.OnLines(LinesOfStart(start, options, checkpoint));
  };
  const auto report = [&](const Progress& now) {
    watcher.OnProgress(now);
    return true;
  };
  ReportProgress(report, options);
  std::string saved;  // What to tell of the files that a failure leaves.
  if (writes) {
    options.on_non_finite = [&](const Graph& failed, const NamedTensors& batch) {
      saved = SaveFailedStep(failed, batch, path);
    };
    options.on_abandoned = [&](const Graph& trained) {
      saved.insert(0, SaveAside(trained, path, files, "unfinished"));
    };
  }
  const absl::StatusOr<TrainOutcome> result = training.Run();
  if (!result.ok()) {
    RefuseWith(result.status().code(), absl::StrCat(Lead(job), result.status().message(), saved));
  }
  watcher.OnLines(LinesOfEnd(*result, job.settings));
  if (writes && result->end != TrainEnd::kStopped) {
    Deliver(job, *result, saved);
  } else if (writes && checkpoint.empty()) {
    job.warn({"the run was stopped, and only --checkpoint lets one resume." +
              SaveAside(result->graph, path, files, "unfinished")});
  }
  OrRefuse(result->failure);
  return result->end;
}

}  // namespace

TrainingEnd TrainModel(const Invocation& invocation, TrainingWatcher& watcher) {
  absl::StatusOr<TrainEnd> end;
  bool is_told = false;
  const absl::Status status = WithMpi([&](Peers* peers) {
    // Rank 0 hears of every failure, and tells of it before any rank can end the job.
    const bool tells = OrAlone(peers).rank() == 0;
    if (!tells) watcher.OnOtherRank();
    end = Guarded([&] { return TrainAndSave(invocation, watcher, peers); });
    if (tells && !end.ok()) watcher.OnError(end.status());
    is_told = !tells || !end.ok();
    return end.status();
  });
  if (!is_told) OrRefuse(status);
  if (!status.ok()) return TrainingEnd::kFailed;
  return *end == TrainEnd::kStopped ? TrainingEnd::kStopped : TrainingEnd::kSaved;
}

}  // namespace flatgrad::api
