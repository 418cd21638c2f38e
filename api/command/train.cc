#include "runtime/train/train.h"

#include <filesystem>
#include <memory>

#include "cli/console.h"
#include "cli/stop_signals.h"
#include "cli/train_flags.h"
#include "cli/train_progress.h"
#include "cli/train_rescue.h"
#include "cli/training_data_flags.h"
#include "cli/verbs.h"
#include "io/files/output_file.h"
#include "io/runs/run_files.h"
#include "runtime/peers/peers.h"

namespace flatgrad::cli {
namespace {

struct Options {
  ModelFlags model;
  TuningFlags tuning;
  TrainFlags train;
  TrainingDataFlags data;
  std::string path;
};

// Saves the model, and refuses with any failure of the run or of the saving.
void Deliver(const Options& options, const TrainOutcome& result, const std::string& replay) {
  const ModelFlags& model = options.model;
  std::error_code error;
  // Half a run replaces no earlier result.
  const bool is_aside =
      result.end == TrainEnd::kCutShort && std::filesystem::is_regular_file(options.path, error);
  const absl::Status saved =
      is_aside ? absl::OkStatus() : Guarded([&] { model.Save(result.graph, options.path); });
  if (saved.ok() && result.failure.ok()) return;

  std::string message;
  if (!result.failure.ok()) {
    message = absl::StrCat(model.path, ": ", result.failure.message(), replay);
  }
  if (!saved.ok()) absl::StrAppend(&message, message.empty() ? "" : "\n", saved.message());
  const char* tag = result.end == TrainEnd::kCutShort ? "unfinished" : "rescued";
  absl::StrAppend(&message, is_aside || !saved.ok()
                                ? SaveAside(model, result.graph, options.path, tag)
                                : "\nThe model is saved as " + options.path);
  RefuseWith(result.failure.ok() ? saved.code() : result.failure.code(), message);
}

// Has a signal stop the run between two steps. With no checkpoint there is nothing to save until
// the first step is done, so until then a signal ends the process at once.
void StopOnSignals(TrainOptions& train) {
  train.cancelled = &StopIsWanted();
  if (!train.checkpoint.empty()) return CatchStopSignals(/*insists=*/true);
  train.on_step = [show = std::move(train.on_step)](const TrainProgress& now) {
    if (now.step == 1) CatchStopSignals(/*insists=*/false);
    return show(now);
  };
}

TrainEnd TrainAndSave(const Options& options, Peers* peers) {
  const ModelFlags& model = options.model;
  const bool writes = peers == nullptr || peers->rank() == 0;
  TrainOptions train = options.train.Options();
  train.losses = options.tuning.losses;
  train.train = options.tuning.train;
  train.freeze = options.tuning.freeze;
  train.seed = model.Seed();
  train.peers = peers;

  Graph graph = model.LoadInitialized();
  std::string saved;  // What to tell of the files that a failure leaves.
  if (writes) {
    model.CheckSavable(options.path);
    for (const std::string& path : {train.checkpoint, train.metrics, train.report}) {
      model.files.Writes(path);
    }
    train.on_non_finite = [&](const Graph& failed, const NamedTensors& batch) {
      saved = SaveFailedStep(failed, batch, options.path);
    };
    train.on_abandoned = [&](const Graph& trained) {
      saved.insert(0, SaveAside(model, trained, options.path, "unfinished"));
    };
  }
  const OpenedData opened = options.data.Open(model, options.tuning, train, options.path, graph);
  // Its lines would spoil a model that goes to the same place.
  TrainProgressView view(train, /*prints=*/!IsSameFile(options.path, "/dev/stdout"));
  view.Show(opened.summary);
  StopOnSignals(train);
  runtime::RunFiles records({train.metrics, train.report, train.checkpoint}, peers);
  const absl::StatusOr<TrainOutcome> result =
      runtime::Train(std::move(graph), opened.data,
                     opened.validation ? &*opened.validation : nullptr, train, records);
  if (!result.ok()) {
    RefuseWith(result.status().code(),
               absl::StrCat(model.path, ": ", result.status().message(), saved));
  }
  view.ShowEnd(*result);
  if (writes && result->end != TrainEnd::kStopped) {
    Deliver(options, *result, saved);
  } else if (writes && train.checkpoint.empty()) {
    Warn({"the run was stopped, and only --checkpoint lets one resume." +
          SaveAside(model, result->graph, options.path, "unfinished")});
  }
  OrRefuse(result->failure);
  return result->end;
}

ExitStatus Train(const Options& options) {
  absl::StatusOr<TrainEnd> end;
  bool is_told = false;
  const absl::Status status = WithMpi([&](Peers* peers) {
    // Rank 0 hears of every failure, and tells of it before any rank can end the job.
    const bool tells = peers == nullptr || peers->rank() == 0;
    if (!tells) Mute();
    end = Guarded([&] { return TrainAndSave(options, peers); });
    if (tells && !end.ok()) ReportError(end.status());
    is_told = !tells || !end.ok();
    return end.status();
  });
  if (!is_told) OrRefuse(status);
  if (!status.ok()) return kBadInput;
  if (*end == TrainEnd::kStopped) EndByStopSignal();
  return kDone;
}

}  // namespace

Action DefineTrain(Flags& flags) {
  const auto options = std::make_shared<Options>();
  flags.Text("-o", "FILE", options->path,
             "The result: .fg, .json, .onnx, or .safetensors or .npz for the parameters alone");
  flags.Required("-o");
  options->model.Declare(flags);
  options->data.Declare(flags);
  options->train.Declare(flags);
  flags.Excludes("--validate", "--validation-split");
  options->tuning.Declare(flags);
  flags.Examples(R"(
  flatgrad train model.json --data train.npz --validate test.npz --epochs 5 -o trained.fg
  flatgrad train model.json --data iris.csv --epochs 100 --lr 0.01 -o trained.fg
  flatgrad train resnet.onnx --data photos/ --train 'fc.*' -o tuned.onnx
  mpirun -n 4 flatgrad train model.fg --data train.npz --checkpoint run.ckpt -o trained.fg)");
  return [options] { return Train(*options); };
}

}  // namespace flatgrad::cli
