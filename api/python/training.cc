// Training in flatgrad._native: whole runs, and trainers.
#include "api/cpp/progress_text.h"
#include "api/python/calls.h"
#include "api/python/interludes.h"

namespace flatgrad::python {
namespace {

using Callable = std::optional<nb::callable>;

nb::tuple FieldsOf(const Progress& now) {
  nb::dict metrics;
  for (const auto& [name, number] : now.metrics) metrics[FromText(name)] = number;
  return nb::make_tuple(now.epoch, now.step, now.samples, now.loss, now.lr, now.seconds,
                        now.validation_loss, now.accuracy, now.step_loss, now.epochs, now.part,
                        metrics);
}

void Keep(const std::optional<FailedStep>& failed, nb::dict& kept) {
  if (failed) kept["failed"] = nb::make_tuple(failed->model, FromArrays(failed->batch));
}

// Python's side of a run. An exception, from any of it or from Ctrl-C, stops the run between two
// steps, so that any checkpoint is written.
class Hooks : public Interludes {
 public:
  // Each takes a Progress. The first two return whether to go on, and `show` draws a bar.
  Hooks(Callable on_step, Callable on_epoch, Callable show)
      : on_step_(std::move(on_step)), on_epoch_(std::move(on_epoch)), show_(std::move(show)) {}

  bool Report(const Progress& now) {
    const Callable& callback = now.epoch_done ? on_epoch_ : on_step_;
    const bool is_due = IsDue();
    const bool shows = show_ && (is_due || now.epoch_done);
    if (!callback && !is_due && !shows) return !have_failed();
    bool goes_on = false;
    Take([&] {
      const nb::object moment = nb::cast(now, nb::rv_policy::copy);
      if (shows) Call(*show_, moment);
      goes_on = !callback || nb::cast<bool>(Call(*callback, moment));
    });
    return goes_on;
  }

  // `source` has the method `at`, which gives a dict, and the number `count`. It must outlive the
  // result.
  Batches BatchesOf(nb::handle source) {
    const auto at = [this, source](int64_t epoch, int64_t index) {
      absl::StatusOr<Arrays> batch = absl::CancelledError();
      Take([&] { batch = ToArrays(Call(source.attr("at"), epoch, index)); });
      return batch;
    };
    return {at, nb::cast<int64_t>(source.attr("count"))};
  }

 private:
  const Callable on_step_;
  const Callable on_epoch_;
  const Callable show_;
};

// `sources` has the options that are batches. A model that has trained, and a step that has failed,
// go into `kept` before anything is raised.
nb::tuple TrainModel(const Model& model, nb::handle data, const nb::dict& options,
                     const nb::dict& sources, const nb::tuple& callbacks, nb::dict kept) {
  Hooks hooks(nb::cast<Callable>(callbacks[0]), nb::cast<Callable>(callbacks[1]),
              nb::cast<Callable>(callbacks[2]));
  const Arrays arrays = ToArrays(data);
  Options settings = ToOptions(options);
  for (const auto [name, source] : sources) settings.emplace(ToText(name), hooks.BatchesOf(source));
  std::optional<Model> trained;
  std::optional<FailedStep> failed;
  absl::StatusOr<TrainResult> outcome = Working([&] {
    const auto report = [&](const Progress& now) { return hooks.Report(now); };
    return Train(model, arrays, settings, report, &trained, &failed);
  });
  if (outcome.ok()) trained = outcome->model;
  if (trained) kept["model"] = *trained;
  Keep(failed, kept);
  Warn(outcome.ok() ? outcome->warnings : model.TakeWarnings());
  hooks.RaiseAnyFailure();
  const TrainResult result = ValueOrRaise(std::move(outcome));
  nb::list epochs;
  for (const Progress& epoch : result.epochs) epochs.append(FieldsOf(epoch));
  return nb::make_tuple(result.model, epochs, result.best_epoch, result.stopped,
                        FromText(result.settings), FromText(result.failure.message()));
}

// A step that fails is the exception's "failed".
double Step(Trainer& trainer, nb::handle batch, nb::handle options) {
  const Arrays arrays = ToArrays(batch);
  const Options settings = options.is_none() ? Options() : ToOptions(nb::cast<nb::dict>(options));
  std::optional<FailedStep> failed;
  Strings warnings;
  const absl::StatusOr<double> loss = Working([&] {
    absl::StatusOr<double> result = trainer.Step(arrays, settings, &failed);
    warnings = trainer.TakeWarnings();
    return result;
  });
  Warn(warnings);
  try {
    return ValueOrRaise(loss);
  } catch (const nb::python_error& error) {
    auto members = nb::cast<nb::dict>(error.value().attr("__dict__"));
    Keep(failed, members);
    throw;
  }
}

}  // namespace

void DefineTraining(nb::module_& module) {
  module.def("train", TrainModel);
  nb::class_<Progress>(module, "Progress")
      .def_ro("epoch_done", &Progress::epoch_done)
      .def("fields", FieldsOf)
      .def("model", [](const Progress& now) { return Releasing<>(now.model)(); })
      .def("text", [](const Progress& now) {
        return now.epoch_done ? api::EpochLineOf(now) : api::BarOf(now);
      });
  module.def("create_trainer", Bind(Trainer::Create));
  module.def("create_trainer_from_memory", [](const Model& model, const nb::bytes& bytes,
                                              const nb::dict& options) {
    const absl::string_view view(bytes.c_str(), bytes.size());
    const Options settings = ToOptions(options);
    return Releasing<>([&] { return Trainer::CreateFromMemory(model, view, settings); })();
  });
  nb::class_<Trainer>(module, "Trainer")
      .def("step", Step, nb::arg("batch"), nb::arg("options").none())
      .def("apply_gradients", Releasing<Trainer, Arrays, Options>(
                                  [](Trainer handle, const Arrays& arrays, const Options& options) {
                                    return handle.ApplyGradients(arrays, options);
                                  }))
      .def(
          "end_epoch",
          [](Trainer& trainer, std::optional<double> loss) {
            RaiseIfError(WithoutGil([&] { return trainer.EndEpoch(loss); }));
          },
          nb::arg("loss").none())
      // Another thread's step may hold the trainer, and want the GIL for a custom op.
      .def("counts",
           [](const Trainer& trainer) {
             const auto [steps, epochs, lr] = WithoutGil(
                 [&] { return std::tuple(trainer.steps(), trainer.epochs(), trainer.lr()); });
             return nb::make_tuple(steps, epochs, lr);
           })
      .def("model", Bind(&Trainer::model))
      .def("save", Bind(&Trainer::Save))
      .def("save_to_memory", Bind(&Trainer::SaveToMemory));
}

}  // namespace flatgrad::python
