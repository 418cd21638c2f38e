#include "flatgrad/runtime/train/train.h"

#include <chrono>
#include <filesystem>
#include <memory>
#include <set>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "flatgrad/cli/console.h"
#include "flatgrad/cli/stop_signals.h"
#include "flatgrad/cli/train_flags.h"
#include "flatgrad/cli/train_progress.h"
#include "flatgrad/cli/training_data_flags.h"
#include "flatgrad/cli/verbs.h"
#include "flatgrad/graph/formats/array_file.h"
#include "flatgrad/graph/formats/model_file.h"
#include "flatgrad/graph/joined.h"
#include "flatgrad/runtime/train/dataset.h"
#include "flatgrad/runtime/train/peers.h"

namespace flatgrad::cli {
namespace {

namespace fs = std::filesystem;
using runtime::Dataset;

// Longer than mpirun takes to end a job.
constexpr std::chrono::seconds kWaitForRankZero{5};

struct Options {
  ModelFlags model;
  TuningFlags tuning;
  TrainFlags train;
  TrainingDataFlags data;
  std::string path;
};

// Refuses now what would fail, or overwrite another of the run's files, hours later.
void CheckPaths(const Options& options, const TrainOptions& train) {
  options.model.CheckSavable(options.path);
  std::error_code error;
  const auto canonical = [&](const std::string& path) {
    return fs::weakly_canonical(fs::absolute(path, error), error);
  };
  std::set<fs::path> taken = {canonical(options.path), canonical(options.model.path)};
  for (const std::string& path : Joined(options.model.weights, options.model.plugins)) {
    taken.insert(canonical(path));
  }
  for (const std::string& path : {train.checkpoint, train.metrics, train.report}) {
    if (path.empty()) continue;
    CheckWritable(path);
    Require(taken.insert(canonical(path)).second || fs::is_character_file(path, error), path,
            ": it is named for two of the run's files. Give each its own.");
  }
}

std::string ShellWord(const std::string& word) {
  const bool plain = std::ranges::all_of(word, [](char letter) {
    return absl::ascii_isalnum(letter) ||
           absl::string_view("/._-").find(letter) != absl::string_view::npos;
  });
  return plain ? word : absl::StrCat("'", absl::StrReplaceAll(word, {{"'", "'\\''"}}), "'");
}

// Saves a step that failed beside the output, and returns what to tell of it.
std::string SaveReplay(const std::string& output, const Graph& graph, const NamedTensors& batch) {
  std::error_code error;
  const bool is_stream = fs::exists(output, error) && !fs::is_regular_file(output, error);
  std::string stem = fs::path(is_stream ? "train" : output).replace_extension();
  if (stem.starts_with('-')) stem.insert(0, "./");
  const std::string graph_path = stem + ".failed.fg";
  const std::string batch_path = stem + ".failed.npz";
  absl::Status status = SaveArrayFile(batch, batch_path);
  if (status.ok()) status = SaveGraph(graph, graph_path);
  if (!status.ok()) return absl::StrCat("\nThe step could not be saved: ", status.message());
  return absl::StrCat(
      "\nThat step's weights and batch are saved. This replays it:\n  flatgrad check ",
      ShellWord(graph_path), " -i ", ShellWord(batch_path));
}

TrainOutcome Fit(const Options& options, TrainOptions train, const Graph& graph,
                 const Dataset& data, const std::optional<Dataset>& validation) {
  TrainProgressView view(train);
  std::string replay;
  if (train.peers == nullptr || train.peers->rank() == 0) {
    train.on_non_finite = [&](const Graph& failed, const NamedTensors& batch) {
      replay = SaveReplay(options.path, failed, batch);
    };
  }
  // Without a checkpoint there is nothing to save, and a signal ends the process at once.
  if (!train.checkpoint.empty()) train.cancelled = &CatchStopSignals();
  absl::StatusOr<TrainOutcome> result =
      runtime::Train(graph, data, validation ? &*validation : nullptr, train);
  if (!result.ok()) {
    RefuseWith(result.status().code(),
               absl::StrCat(options.model.path, ": ", result.status().message(), replay));
  }
  view.ShowEnd(*result);
  return *std::move(result);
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
  if (writes) CheckPaths(options, train);
  const OpenedData opened = options.data.Open(model, options.tuning, train, options.path, graph);
  TrainOutcome result = Fit(options, train, graph, opened.data, opened.validation);
  if (writes && result.end != TrainEnd::kStopped) model.Save(std::move(result.graph), options.path);
  return result.end;
}

ExitStatus Train(const Options& options) {
  std::unique_ptr<Peers> peers = OrRefuse(JoinMpi());
  const int rank = peers ? peers->rank() : 0;
  if (rank != 0) Mute();
  const absl::StatusOr<TrainEnd> end = Guarded([&] { return TrainAndSave(options, peers.get()); });
  if (!end.ok() && rank != 0) {
    // Most errors strike every rank. Then rank 0 tells of it and ends the job, and this never
    // wakes.
    std::this_thread::sleep_for(kWaitForRankZero);
    OrRefuse(Within(absl::StrCat("rank ", rank), end.status()));
  }
  OrRefuse(end.status());
  LeaveMpi(std::move(peers));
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
