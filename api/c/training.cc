// Training in C.
#include "api/c/handles.h"

namespace {

using Failed = std::optional<flatgrad::FailedStep>;

// What a flatgrad_failed_step points into.
struct OwnedStep : flatgrad_failed_step {
  explicit OwnedStep(const flatgrad::FailedStep& step)
      : flatgrad_failed_step{}, replay(step.model), arrays(step.batch) {
    model = &replay;
    batch = arrays.list.data();
  }

  const flatgrad_model replay;
  const flatgrad_results arrays;
};

std::shared_ptr<const flatgrad_failed_step> Owned(const Failed& failed) {
  return failed ? std::make_shared<OwnedStep>(*failed) : nullptr;
}

flatgrad_error* WithFailedStep(flatgrad_error* error, const Failed& failed) {
  // With no memory left, the error is one that all callers share, or is worth more than the step.
  if (error != nullptr && failed && error->code == absl::StatusCode::kFailedPrecondition) {
    flatgrad::Guarded([&] { error->failed_step = Owned(failed); }).IgnoreError();
  }
  return error;
}

struct OwnedProgress : flatgrad_progress {
  const flatgrad::Progress& now;
};

// What a flatgrad_train_result points into.
struct OwnedResult : flatgrad_train_result {
  OwnedResult(const flatgrad::TrainResult& result, const Failed& failed)
      : flatgrad_train_result{.best_epoch = result.best_epoch, .stopped = result.stopped},
        trained(result.model),
        texts(result.warnings),
        settings_text(result.settings),
        failure_text(result.failure.message()),
        step(Owned(failed)) {
    failed_step = step.get();
    model = &trained;
    warnings = list.data();
    settings = settings_text.c_str();
    failure = result.failure.ok() ? nullptr : failure_text.c_str();
  }

  const flatgrad_model trained;
  const std::vector<std::string> texts;
  const std::vector<const char*> list = flatgrad::c::ListOf(texts);
  const std::string settings_text;
  const std::string failure_text;
  const std::shared_ptr<const flatgrad_failed_step> step;
};

std::function<bool(const flatgrad::Progress&)> Reporter(flatgrad_train_callback callback,
                                                        void* user_data) {
  return [=](const flatgrad::Progress& now) {
    constexpr double kNone = std::numeric_limits<double>::quiet_NaN();
    std::vector<const char*> names;
    std::vector<double> metrics;
    for (const auto& [name, number] : now.metrics) {
      names.push_back(name.c_str());
      metrics.push_back(number);
    }
    static constexpr const char* kEnd = nullptr;
    if (!names.empty()) names.push_back(kEnd);
    const OwnedProgress progress{
        {now.epoch_done, now.epoch, now.step, now.samples, now.loss, now.lr, now.seconds,
         now.validation_loss.value_or(kNone), now.accuracy.value_or(kNone), now.step_loss,
         now.epochs, now.part.value_or(kNone), names.empty() ? &kEnd : names.data(),
         metrics.data()},
        now};
    return callback == nullptr || callback(&progress, user_data) != 0;
  };
}

template <typename Train>
flatgrad_error* GiveTrained(flatgrad_train_result** result, const Train& train) {
  std::optional<flatgrad::Model> unfinished;
  Failed failed;
  const auto work = [&] {
    const flatgrad::TrainResult trained = OrRefuse(train(&unfinished, &failed));
    return new OwnedResult(trained, failed);
  };
  return WithFailedStep(Give(result, work, unfinished), failed);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
struct flatgrad_trainer {
  explicit flatgrad_trainer(const flatgrad::Trainer& wrapped) : trainer(wrapped) {}

  flatgrad::Trainer trainer;
};

flatgrad_error* flatgrad_train(const flatgrad_model* model, const flatgrad_array* data,
                               const flatgrad_option* options, flatgrad_train_callback callback,
                               void* user_data, flatgrad_train_result** result) {
  return GiveTrained(result, [&](std::optional<flatgrad::Model>* unfinished, Failed* failed) {
    return flatgrad::Train(ModelOf(model), FromC(data), FromC(options),
                           Reporter(callback, user_data), unfinished, failed);
  });
}

flatgrad_error* flatgrad_train_perceptron(const flatgrad_option* options,
                                          flatgrad_train_callback callback, void* user_data,
                                          flatgrad_train_result** result) {
  return GiveTrained(result, [&](std::optional<flatgrad::Model>* unfinished, Failed* failed) {
    return flatgrad::TrainPerceptron(FromC(options), Reporter(callback, user_data), unfinished,
                                     failed);
  });
}

flatgrad_error* flatgrad_progress_model(const flatgrad_progress* progress, flatgrad_model** model) {
  return Produce(model, [&] {
    return static_cast<const OwnedProgress*>(NonNull(progress, "the progress"))->now.model();
  });
}

const flatgrad_failed_step* flatgrad_error_failed_step(const flatgrad_error* error) {
  return error == nullptr ? nullptr : error->failed_step.get();
}

void flatgrad_train_result_free(flatgrad_train_result* result) {
  delete static_cast<OwnedResult*>(result);
}

flatgrad_error* flatgrad_trainer_new(const flatgrad_model* model, const flatgrad_option* options,
                                     flatgrad_trainer** trainer) {
  return Produce(trainer,
                 [&] { return flatgrad::Trainer::Create(ModelOf(model), FromC(options)); });
}

flatgrad_error* flatgrad_trainer_new_from_memory(const flatgrad_model* model,
                                                 const void* checkpoint, size_t bytes,
                                                 const flatgrad_option* options,
                                                 flatgrad_trainer** trainer) {
  return Produce(trainer, [&] {
    const auto* start = static_cast<const char*>(NonNull(checkpoint, "the checkpoint"));
    return flatgrad::Trainer::CreateFromMemory(ModelOf(model), {start, bytes}, FromC(options));
  });
}

flatgrad_error* flatgrad_trainer_step(flatgrad_trainer* trainer, const flatgrad_array* batch,
                                      const flatgrad_option* options, double* loss_or_null) {
  Failed failed;
  const auto step = [&] {
    const double loss = OrRefuse(
        NonNull(trainer, "the trainer")->trainer.Step(FromC(batch), FromC(options), &failed));
    if (loss_or_null != nullptr) *loss_or_null = loss;
  };
  return WithFailedStep(Attempt(step), failed);
}

flatgrad_error* flatgrad_trainer_apply_gradients(flatgrad_trainer* trainer,
                                                 const flatgrad_array* gradients,
                                                 const flatgrad_option* options) {
  return Attempt([&] {
    OrRefuse(
        NonNull(trainer, "the trainer")->trainer.ApplyGradients(FromC(gradients), FromC(options)));
  });
}

flatgrad_error* flatgrad_trainer_end_epoch(flatgrad_trainer* trainer,
                                           const double* validation_loss_or_null) {
  std::optional<double> loss;
  if (validation_loss_or_null != nullptr) loss = *validation_loss_or_null;
  return Attempt([&] { OrRefuse(NonNull(trainer, "the trainer")->trainer.EndEpoch(loss)); });
}

int64_t flatgrad_trainer_steps(const flatgrad_trainer* trainer) {
  return trainer == nullptr ? 0 : trainer->trainer.steps();
}

int64_t flatgrad_trainer_epochs(const flatgrad_trainer* trainer) {
  return trainer == nullptr ? 0 : trainer->trainer.epochs();
}

double flatgrad_trainer_lr(const flatgrad_trainer* trainer) {
  return trainer == nullptr ? 0 : trainer->trainer.lr();
}

flatgrad_error* flatgrad_trainer_save(const flatgrad_trainer* trainer, const char* path) {
  return Attempt(
      [&] { OrRefuse(NonNull(trainer, "the trainer")->trainer.Save(NonNull(path, "the path"))); });
}

flatgrad_error* flatgrad_trainer_save_to_memory(const flatgrad_trainer* trainer,
                                                flatgrad_bytes** bytes) {
  return Give(bytes, [&] {
    return new flatgrad::c::OwnedBytes(
        OrRefuse(NonNull(trainer, "the trainer")->trainer.SaveToMemory()));
  });
}

flatgrad_error* flatgrad_trainer_model(const flatgrad_trainer* trainer, flatgrad_model** model) {
  return Produce(model, [&] { return NonNull(trainer, "the trainer")->trainer.model(); });
}

flatgrad_error* flatgrad_trainer_take_warnings(flatgrad_trainer* trainer,
                                               flatgrad_warnings** warnings) {
  return Give(warnings, [&] {
    return new flatgrad_warnings(NonNull(trainer, "the trainer")->trainer.TakeWarnings());
  });
}

void flatgrad_trainer_free(flatgrad_trainer* trainer) { delete trainer; }
