// Training in C.
#include "flatgrad/bindings/c/handles.h"

using flatgrad::OrRefuse;
using flatgrad::api::FromC;
using flatgrad::api::NonNull;
using flatgrad::c::ModelOf;
using flatgrad::c::Produce;

// NOLINTNEXTLINE(readability-identifier-naming)
struct flatgrad_trainer {
  explicit flatgrad_trainer(const flatgrad::Trainer& wrapped) : trainer(wrapped) {}

  flatgrad::Trainer trainer;
};

flatgrad_error* flatgrad_fit(const flatgrad_model* model, const flatgrad_array* data,
                             const flatgrad_option* options, flatgrad_fit_callback callback,
                             void* user_data, flatgrad_model** trained) {
  const auto report = [&](const flatgrad::Progress& now) {
    constexpr double kNone = std::numeric_limits<double>::quiet_NaN();
    const flatgrad_progress progress{now.epoch_done,
                                     now.epoch,
                                     now.step,
                                     now.samples,
                                     now.loss,
                                     now.rate,
                                     now.seconds,
                                     now.validation_loss.value_or(kNone),
                                     now.accuracy.value_or(kNone)};
    return callback == nullptr || callback(&progress, user_data) != 0;
  };
  return Produce(trained, [&]() -> absl::StatusOr<flatgrad::Model> {
    return OrRefuse(flatgrad::Fit(ModelOf(model), FromC(data), FromC(options), report)).model;
  });
}

flatgrad_error* flatgrad_trainer_new(const flatgrad_model* model, const flatgrad_option* options,
                                     flatgrad_trainer** trainer) {
  return Produce(trainer,
                 [&] { return flatgrad::Trainer::Create(ModelOf(model), FromC(options)); });
}

flatgrad_error* flatgrad_trainer_step(flatgrad_trainer* trainer, const flatgrad_array* batch,
                                      const flatgrad_option* options, double* loss_or_null) {
  return flatgrad::c::Attempt([&] {
    const double loss =
        OrRefuse(NonNull(trainer, "the trainer")->trainer.Step(FromC(batch), FromC(options)));
    if (loss_or_null != nullptr) *loss_or_null = loss;
  });
}

flatgrad_error* flatgrad_trainer_model(const flatgrad_trainer* trainer, flatgrad_model** model) {
  return Produce(model, [&] { return NonNull(trainer, "the trainer")->trainer.model(); });
}

void flatgrad_trainer_free(flatgrad_trainer* trainer) { delete trainer; }
