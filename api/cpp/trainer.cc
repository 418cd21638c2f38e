// The public Trainer, on runtime::OwnLoop.
#include "api/cpp/messages.h"
#include "api/cpp/saving.h"
#include "api/cpp/training_models.h"
#include "api/options/reader.h"
#include "io/files/input_file.h"
#include "runtime/train/loop/own_loop.h"

namespace flatgrad {
namespace {

using runtime::Checkpoint;

// The checkpoint's options, but for those that `given` replaces.
Options Resumed(const Checkpoint& checkpoint, Options given) {
  Options kept;
  for (const auto& [name, value] : checkpoint.options) {
    kept.emplace(name, api::ToOption(value, value.type()));
  }
  if (given.contains("schedule") && kept.contains("schedule") &&
      api::ToAttr(given.at("schedule")) != api::ToAttr(kept.at("schedule"))) {
    for (const char* name : {"decay_steps", "decay_epochs", "decay_factor"}) kept.erase(name);
  }
  if (given.contains("decay_steps")) kept.erase("decay_epochs");
  if (given.contains("decay_epochs")) kept.erase("decay_steps");
  given.merge(kept);
  return given;
}

StepSettings StepSettingsOf(const Options& options) {
  StepSettings settings;
  api::ReadOptions(options, api::kStep, {&settings});
  return settings;
}

Model WithAdapter(const Model& model, const api::Settings& settings) {
  if (settings.lora.rank == 0) return model;
  return OrRefuse(
      api::ModelState::Of(model).With([&](api::Job& job) { job.AddAdapter(settings); }));
}

}  // namespace

class Trainer::State {
 public:
  State(const Model& of, const api::Settings& settings, const Checkpoint* checkpoint)
      : model(WithAdapter(of, settings)),
        threads(settings.call.threads),
        loop(start().graph, WithHooks(settings.train), checkpoint) {}

  static std::shared_ptr<State> From(const Model& model, const SharedBytes& bytes,
                                     const Options& options) {
    const Checkpoint checkpoint = runtime::ReadCheckpoint(bytes);
    const api::Settings settings(Resumed(checkpoint, options), api::kTrainer);
    return std::make_shared<State>(model, settings, &checkpoint);
  }

  const api::ModelState& start() const { return api::ModelState::Of(model); }

  const Model model;
  const int64_t threads;

  std::mutex mutex;  // For all below.
  runtime::OwnLoop loop;
  api::Snapshots snapshots;
  std::optional<FailedStep>* failed = nullptr;  // Of the step under way.

 private:
  TrainOptions WithHooks(TrainOptions options) {
    options.on_non_finite = [this](const Graph& graph, const NamedTensors& batch) {
      if (failed != nullptr) *failed = api::MakeFailedStep(graph, batch, start().heritage);
    };
    return options;
  }
};

absl::StatusOr<Trainer> Trainer::Create(const Model& model, const Options& options) {
  return api::Entry([&] {
    runtime::RunPaths paths;
    api::ReadOptions(options, api::kTrainer, {&paths});
    const std::string& path = paths.checkpoint;
    if (!options.contains("checkpoint")) {
      return Trainer(
          std::make_shared<State>(model, api::Settings(options, api::kTrainer), nullptr));
    }
    return Trainer(
        About("checkpoint " + path, [&] { return State::From(model, ReadFile(path), options); }));
  });
}

absl::StatusOr<Trainer> Trainer::CreateFromMemory(const Model& model, absl::string_view checkpoint,
                                                  const Options& options) {
  return api::Entry([&] {
    Require(checkpoint.data() != nullptr, "the checkpoint's bytes are a null pointer.");
    Require(!options.contains("checkpoint"), "give the checkpoint as bytes or as a file.");
    return Trainer(
        About("the checkpoint", [&] { return State::From(model, {checkpoint}, options); }));
  });
}

absl::StatusOr<double> Trainer::Step(const Arrays& batch, const Options& options,
                                     std::optional<FailedStep>* failed) {
  return api::Entry([&] {
    const StepSettings settings = StepSettingsOf(options);
    const NamedTensors arrays = api::Borrowed(batch, "input");
    return api::OnThreads(state_->threads, [&] {
      const std::lock_guard lock(state_->mutex);
      state_->failed = failed;
      return state_->loop.Step(arrays, settings);
    });
  });
}

absl::Status Trainer::ApplyGradients(const Arrays& gradients, const Options& options) {
  return api::Entry([&] {
    const StepSettings settings = StepSettingsOf(options);
    const NamedTensors arrays = api::Borrowed(gradients, "the gradient of");
    api::OnThreads(state_->threads, [&] {
      const std::lock_guard lock(state_->mutex);
      state_->loop.Apply(arrays, settings);
      return true;
    });
  });
}

absl::Status Trainer::EndEpoch(std::optional<double> validation_loss) {
  return api::Entry([&] {
    const std::lock_guard lock(state_->mutex);
    state_->loop.EndEpoch(validation_loss);
  });
}

int64_t Trainer::steps() const {
  const std::lock_guard lock(state_->mutex);
  return state_->loop.place().now.step;
}

int64_t Trainer::epochs() const {
  const std::lock_guard lock(state_->mutex);
  return std::ssize(state_->loop.place().epochs);
}

double Trainer::lr() const {
  const std::lock_guard lock(state_->mutex);
  return state_->loop.place().now.rate;
}

absl::StatusOr<Model> Trainer::model() const {
  return api::Entry([&] {
    const std::lock_guard lock(state_->mutex);
    if (!state_->loop.has_begun()) return state_->model;
    const api::ModelState& start = state_->start();
    return state_->snapshots.Make(state_->loop.TakeSnapshot(), start, start.heritage);
  });
}

absl::Status Trainer::Save(const std::string& path) const {
  return api::Entry([&] {
    const api::ModelState& start = state_->start();
    // The model may well have been loaded from the checkpoint that this replaces.
    if (!runtime::IsCheckpointFile(path)) JobFiles(start.heritage.files).Writes(path);
    const std::lock_guard lock(state_->mutex);
    const Checkpoint checkpoint = state_->loop.ToCheckpoint();
    About(path, [&] {
      const PathLock unused_by_runs(path);
      WriteFile(path, {api::PrivacyOfModel(start.graph, start.heritage.files, path)},
                [&](ByteSink sink) { runtime::WriteCheckpoint(checkpoint, sink); });
    });
  });
}

absl::StatusOr<std::string> Trainer::SaveToMemory() const {
  return api::Entry([&] {
    const std::lock_guard lock(state_->mutex);
    const Checkpoint checkpoint = state_->loop.ToCheckpoint();
    return api::WrittenBytes([&](ByteSink sink) { runtime::WriteCheckpoint(checkpoint, sink); });
  });
}

std::vector<std::string> Trainer::TakeWarnings() {
  const std::lock_guard lock(state_->mutex);
  return api::InOptionWords(state_->loop.TakeWarnings());
}

}  // namespace flatgrad
