#include <chrono>
#include <limits>
#include <memory>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "flatgrad/cli/console.h"
#include "flatgrad/cli/tuning_flags.h"
#include "flatgrad/cli/verbs.h"
#include "flatgrad/runtime/request.h"
#include "flatgrad/runtime/train/fit.h"
#include "flatgrad/runtime/train/optimizer.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::cli {
namespace {

using Clock = std::chrono::steady_clock;
using runtime::Dataset;

struct Options {
  ModelFlags model;
  TuningFlags tuning;
  std::vector<std::string> data;
  std::vector<std::string> validation;
  std::string optimizer = "adam";
  std::optional<double> rate;
  runtime::FitOptions fit;
  bool keep_order = false;
  std::string path;
};

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// One line on stdout for each epoch and, on a terminal, a bar while it runs.
class ProgressReport {
 public:
  ProgressReport(int64_t epochs, int64_t samples) : epochs_(epochs), samples_(samples) {}
  ProgressReport(const ProgressReport&) = delete;
  ProgressReport& operator=(const ProgressReport&) = delete;
  ~ProgressReport() { ClearBar(); }

  void ShowStep(const runtime::Progress& progress) {
    constexpr int64_t kBarWidth = 24;
    constexpr double kSecondsBetweenDraws = 0.1;
    if (!has_bar_ || SecondsSince(last_draw_) < kSecondsBetweenDraws) return;
    last_draw_ = Clock::now();
    const double part = static_cast<double>(progress.samples) / static_cast<double>(samples_);
    const std::string bar(kBarWidth * progress.samples / samples_, '#');
    ShowStatus(absl::StrFormat("epoch %d/%d  [%-*s] %3.0f%%  loss %.4g  %.0f s left",
                               progress.epoch, epochs_, static_cast<int>(kBarWidth), bar,
                               100 * part, progress.loss,
                               SecondsSince(start_) * (1 - part) / part));
  }

  void ShowEpoch(const runtime::Progress& progress,
                 const std::optional<runtime::Evaluation>& held_out) {
    std::string line =
        absl::StrFormat("epoch %d/%d  loss %#.4g", progress.epoch, epochs_, progress.loss);
    if (held_out) absl::StrAppendFormat(&line, "  validation loss %#.4g", held_out->loss);
    if (held_out && held_out->accuracy) {
      absl::StrAppendFormat(&line, "  accuracy %.2f%%", 100 * *held_out->accuracy);
    }
    ClearBar();
    Print(absl::StrFormat("%s  %.2f s\n", line, SecondsSince(start_)));
    start_ = Clock::now();
  }

 private:
  void ClearBar() const {
    if (has_bar_) ShowStatus("");
  }

  const int64_t epochs_;
  const int64_t samples_;
  const bool has_bar_ = CanShowStatus();
  Clock::time_point start_ = Clock::now();  // Of the epoch.
  Clock::time_point last_draw_;
};

Dataset MakeDataset(const std::string& model_path, const Graph& graph,
                    absl::Span<const ValueId> losses, const LoadedArrays& loaded) {
  std::set<std::string> paths;
  for (const auto& [name, path] : loaded.paths) paths.insert(path);
  runtime::Warnings warnings;
  Dataset data = About(paths.empty() ? model_path : absl::StrJoin(paths, ", "),
                       [&] { return Dataset(graph, losses, loaded.arrays, &warnings); });
  Warn(warnings);
  return data;
}

// A model's only output is a loss only if it says how wrong the model is, and nothing tells that
// from a prediction but its size.
void RequireScalarDefault(const Options& options, const Graph& graph, ValueId output,
                          const Dataset& data) {
  if (!options.tuning.losses.empty() || !graph.losses.empty()) return;
  const int64_t fixed =
      runtime::FixedBatchOf(graph, runtime::NeededInputs(graph, {output}), data.first_sample());
  const TensorType type = runtime::TypesOf(graph, {output}, data.Spread(fixed > 0 ? fixed : 2))[0];
  Require(type.size() == 1 && (fixed != 1 || type.shape.empty()), "the graph stores no loss, and ",
          "its output ", Quoted(graph.NameOf(output)), " is no scalar. Add a loss with --attach, ",
          "or name one with --loss.");
}

std::string Introduction(const runtime::Trainer& trainer, int64_t weights, const Dataset& data) {
  std::string text = absl::StrCat("training ", WithCommas(weights), " weights on ",
                                  WithCommas(data.size()), " samples");
  if (trainer.slice_size() > 0) {
    absl::StrAppend(&text, ", in slices of the model's fixed batch of ", trainer.slice_size());
  }
  return text + "\n";
}

Graph Fit(const Options& options, const Graph& graph, std::vector<ValueId> losses,
          const Dataset& data, const std::optional<Dataset>& validation) {
  runtime::TrainingSetup setup{
      std::move(losses),
      runtime::ChooseTrainable(graph, options.tuning.train, options.tuning.freeze),
      options.optimizer};
  runtime::Warnings warnings;
  const auto trainer = OrRefuse(runtime::Trainer::Create(graph, std::move(setup), data, &warnings));
  Warn(warnings);
  const std::vector<const Leaf*> leaves = runtime::IndexLeaves(graph);
  int64_t weights = 0;
  for (const ValueId value : trainer->trained()) weights += leaves[value]->data.size();
  Print(Introduction(*trainer, weights, data));

  runtime::FitOptions fit = options.fit;
  fit.rate = options.rate.value_or(runtime::FindOptimizer(options.optimizer).default_rate);
  fit.shuffle = !options.keep_order;
  fit.seed = options.model.Seed();
  ProgressReport report(fit.epochs, data.size());
  OrRefuse(runtime::Fit(*trainer, data, fit, [&](const runtime::Progress& progress) {
    return Guarded([&] {
      if (progress.samples < data.size()) return report.ShowStep(progress);
      std::optional<runtime::Evaluation> held_out;
      if (validation) {
        held_out = About("--validate",
                         [&] { return OrRefuse(trainer->Evaluate(*validation, fit.batch)); });
      }
      report.ShowEpoch(progress, held_out);
    });
  }));
  return OrRefuse(trainer->Trained());
}

ExitStatus Train(const Options& options) {
  const ModelFlags& model = options.model;
  Graph graph = model.LoadInitialized();
  model.CheckSavable(options.path);
  std::vector<ValueId> losses = About(model.path, [&] {
    std::vector<ValueId> ends = options.tuning.Ends(model, graph);
    CheckOps(graph, ends);
    return ends;
  });
  LoadedArrays loaded =
      LoadInputs(model.path, graph, losses, options.data, options.tuning.Labels());
  losses = About(model.path, [&] { return options.tuning.Losses(graph, losses, loaded.arrays); });
  const Dataset data = MakeDataset(model.path, graph, losses, std::exchange(loaded, {}));
  std::optional<Dataset> validation;
  if (!options.validation.empty()) {
    loaded = About("--validate",
                   [&] { return LoadInputs(model.path, graph, losses, options.validation); });
    validation = MakeDataset(model.path, graph, losses, std::exchange(loaded, {}));
  }
  model.Save(About(model.path,
                   [&] {
                     RequireScalarDefault(options, graph, losses.front(), data);
                     return Fit(options, graph, losses, data, validation);
                   }),
             options.path);
  return kDone;
}

}  // namespace

Action DefineTrain(Flags& flags) {
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  const auto options = std::make_shared<Options>();
  flags.List("--data", "[NAME=]FILE", options->data,
             "Arrays for the inputs, with the samples along the first axis");
  flags.List("--validate", "[NAME=]FILE", options->validation,
             "Held-out arrays, for the loss and accuracy after each epoch");
  flags.Text("-o", "FILE", options->path,
             "The result: .fg, .json, .onnx, or .safetensors or .npz for the parameters alone");
  flags.Required("--data");
  flags.Required("-o");
  flags.Integer("--epochs", 1, kMost, options->fit.epochs, "Passes over the data (default: 1)");
  flags.Integer("--batch", 1, kMost, options->fit.batch, "Samples in a step (default: 32)");
  flags.Choice("--optimizer", runtime::OptimizerNames(), options->optimizer,
               "How weights follow their gradients (default: adam)");
  flags.Number("--lr", 0, 1e30, options->rate,
               "The learning rate (default: 0.001 for adam, 0.01 for sgd)");
  flags.Switch("--no-shuffle", options->keep_order, "Keep the samples in their order");
  options->model.Declare(flags);
  options->tuning.Declare(flags);
  flags.Examples(R"(
  flatgrad train model.json --data train.npz --validate test.npz --epochs 5 -o trained.fg
  flatgrad train resnet.onnx --data pets.npz --attach cross-entropy --new-head 37 \
      --train 'fc.*' -o pets.onnx)");
  return [options] { return Train(*options); };
}

}  // namespace flatgrad::cli
