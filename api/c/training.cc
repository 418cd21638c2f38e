// Training in C.
#include "api/c/handles.h"

namespace {

// What a flatgrad_train_result points into.
struct OwnedResult : flatgrad_train_result {
  explicit OwnedResult(const flatgrad::TrainResult& result)
      : flatgrad_train_result{.best_epoch = result.best_epoch, .stopped = result.stopped},
        trained(result.model),
        texts(result.warnings),
        settings_text(result.settings),
        failure_text(result.failure.message()) {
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
};

std::function<bool(const flatgrad::Progress&)> Reporter(flatgrad_train_callback callback,
                                                        void* user_data) {
  return [=](const flatgrad::Progress& now) {
    constexpr double kNone = std::numeric_limits<double>::quiet_NaN();
    const flatgrad_progress progress{now.epoch_done,
                                     now.epoch,
                                     now.step,
                                     now.samples,
                                     now.loss,
                                     now.lr,
                                     now.seconds,
                                     now.validation_loss.value_or(kNone),
                                     now.accuracy.value_or(kNone)};
    return callback == nullptr || callback(&progress, user_data) != 0;
  };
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
  std::optional<flatgrad::Model> unfinished;
  const auto train = [&] {
    return new OwnedResult(OrRefuse(flatgrad::Train(ModelOf(model), FromC(data), FromC(options),
                                                    Reporter(callback, user_data), &unfinished)));
  };
  return Give(result, train, unfinished);
}

flatgrad_error* flatgrad_train_perceptron(const flatgrad_option* options,
                                          flatgrad_train_callback callback, void* user_data,
                                          flatgrad_train_result** result) {
  std::optional<flatgrad::Model> unfinished;
  const auto train = [&] {
    return new OwnedResult(OrRefuse(
        flatgrad::TrainPerceptron(FromC(options), Reporter(callback, user_data), &unfinished)));
  };
  return Give(result, train, unfinished);
}

void flatgrad_train_result_free(flatgrad_train_result* result) {
  delete static_cast<OwnedResult*>(result);
}

flatgrad_error* flatgrad_trainer_new(const flatgrad_model* model, const flatgrad_option* options,
                                     flatgrad_trainer** trainer) {
  return Produce(trainer,
                 [&] { return flatgrad::Trainer::Create(ModelOf(model), FromC(options)); });
}

flatgrad_error* flatgrad_trainer_step(flatgrad_trainer* trainer, const flatgrad_array* batch,
                                      const flatgrad_option* options, double* loss_or_null) {
  return Attempt([&] {
    const double loss =
        OrRefuse(NonNull(trainer, "the trainer")->trainer.Step(FromC(batch), FromC(options)));
    if (loss_or_null != nullptr) *loss_or_null = loss;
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
