// flatgrad._native: the C++ API with positional arguments, and without the GIL while it works. The
// package's Python files give it keywords, types and documentation.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "api/cpp/no_model.h"
#include "api/python/gpu_array.h"
#include "api/python/tables.h"

namespace flatgrad::python {
namespace {

using Ints = std::vector<int64_t>;
using Strings = std::vector<std::string>;

// How one Python argument reaches C++.
template <typename T>
struct Argument {
  using Type = const T&;
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): the argument outlives the call.
  static const T& Convert(const T& value) { return value; }
};
template <>
struct Argument<Arrays> {
  using Type = nb::handle;
  static Arrays Convert(nb::handle mapping) { return ToArrays(mapping); }
};
template <>
struct Argument<Options> {
  using Type = const nb::dict&;
  static Options Convert(const nb::dict& options) { return ToOptions(options); }
};
template <>
struct Argument<std::string> {
  using Type = nb::handle;
  static std::string Convert(nb::handle text) { return ToText(text); }
};
template <>
struct Argument<absl::Span<const std::string>> {
  using Type = const nb::list&;
  static Strings Convert(const nb::list& texts) { return ToTexts(texts); }
};

// Adds the warnings that wait in a call's argument or result.
template <typename T>
void TakeWarnings(const T& value, Strings& warnings) {
  if constexpr (std::is_same_v<T, Model> || std::is_same_v<T, Trainer>) {
    std::ranges::move(T(value).TakeWarnings(), std::back_inserter(warnings));
  } else if constexpr (std::is_same_v<T, absl::StatusOr<Model>>) {
    if (value.ok()) TakeWarnings(*value, warnings);
  }
}

void ToPython(const absl::Status& status) { RaiseIfError(status); }
nb::dict ToPython(absl::StatusOr<Arrays> arrays) {
  return FromArrays(ValueOrRaise(std::move(arrays)));
}
template <typename T>
T ToPython(absl::StatusOr<T> result) {
  return ValueOrRaise(std::move(result));
}

// Converts the arguments, calls without the GIL, passes on any warnings, and raises an error.
template <typename... Parameters, typename Function>
auto Releasing(Function function) {
  return [function](typename Argument<std::remove_cvref_t<Parameters>>::Type... arguments) {
    Strings warnings;
    const auto call = [&](const auto&... converted) {
      return WithoutGil([&] {
        auto outcome = std::invoke(function, converted...);
        (TakeWarnings(converted, warnings), ..., TakeWarnings(outcome, warnings));
        return outcome;
      });
    };
    auto result = call(Argument<std::remove_cvref_t<Parameters>>::Convert(arguments)...);
    Warn(warnings);
    return ToPython(std::move(result));
  };
}
template <typename Result, typename... Parameters>
auto Bind(Result (*function)(Parameters...)) {
  return Releasing<Parameters...>(function);
}
template <typename Result, typename Class, typename... Parameters>
auto Bind(Result (Class::*method)(Parameters...) const) {
  return Releasing<Class, Parameters...>(method);
}

nb::list InputsOf(const Model& model) {
  nb::list inputs;
  for (const InputInfo& input : model.inputs()) {
    nb::object dtype = nb::none();
    if (input.dtype) dtype = FromElementType(*input.dtype);
    std::optional<Ints> shape;
    if (input.shape) shape.emplace(input.shape->begin(), input.shape->end());
    inputs.append(nb::make_tuple(FromText(input.name), dtype, shape));
  }
  return inputs;
}

Model WithOp(const Model& model, const std::string& name, int inputs, int outputs, bool float64,
             const nb::dict& attributes, const nb::tuple& functions) {
  CustomOp op = ToCustomOp(functions[0], functions[1], functions[2]);
  op.name = name;
  op.inputs = inputs;
  op.outputs = outputs;
  op.float64 = float64;
  op.attributes = ToOptions(attributes);
  return ValueOrRaise(model.WithOp(std::move(op)));
}

nb::tuple FieldsOf(const Progress& now) {
  return nb::make_tuple(now.epoch, now.step, now.samples, now.loss, now.lr, now.seconds,
                        now.validation_loss, now.accuracy);
}

// Each callback takes a Progress's fields, and returns whether to go on. An exception, from them or
// from Ctrl-C, stops the run between two steps, so that any checkpoint is written. A model that
// has trained goes into `kept` before anything is raised.
nb::tuple TrainModel(const Model& model, nb::handle data, const nb::dict& options,
                     const std::optional<nb::callable>& on_step,
                     const std::optional<nb::callable>& on_epoch, nb::list kept) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kBetweenSignalChecks{100};  // Each one waits for the GIL.
  Clock::time_point last_check = Clock::now();
  std::exception_ptr failure;
  const auto report = [&](const Progress& now) {
    const std::optional<nb::callable>& callback = now.epoch_done ? on_epoch : on_step;
    if (failure || (!callback && Clock::now() - last_check < kBetweenSignalChecks)) return !failure;
    last_check = Clock::now();
    bool goes_on = false;
    WithGil([&] {
      try {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        goes_on = !callback || nb::cast<bool>(CallWith(*callback, FieldsOf(now)));
      } catch (const nb::python_error&) {
        failure = std::current_exception();
      }
    });
    return goes_on;
  };
  const Arrays arrays = ToArrays(data);
  const Options settings = ToOptions(options);
  std::optional<Model> trained;
  absl::StatusOr<TrainResult> outcome =
      WithoutGil([&] { return Train(model, arrays, settings, report, &trained); });
  if (outcome.ok()) trained = outcome->model;
  if (trained) kept.append(*trained);
  Warn(outcome.ok() ? outcome->warnings : model.TakeWarnings());
  if (failure) std::rethrow_exception(failure);
  const TrainResult result = ValueOrRaise(std::move(outcome));
  nb::list epochs;
  for (const Progress& epoch : result.epochs) epochs.append(FieldsOf(epoch));
  return nb::make_tuple(result.model, epochs, result.best_epoch, result.stopped,
                        FromText(result.settings), FromText(result.failure.message()));
}

nb::tuple CheckModel(const Model& model, nb::handle inputs, const nb::dict& options) {
  const CheckReport report = Bind(Check)(model, inputs, options);
  return nb::make_tuple(FromText(report.text), FromText(report.json));
}

void DefineModel(nb::module_& module) {
  module.def("load", Bind(Model::Load));
  module.def("no_model", Bind(api::NoModel));
  module.def("load_from_memory", [](const nb::bytes& bytes, const nb::dict& options) {
    const Options settings = ToOptions(options);
    if (settings.contains("borrow")) throw nb::value_error("Python cannot lend a model's bytes.");
    const absl::string_view view(bytes.c_str(), bytes.size());
    return Releasing<>([&] { return Model::LoadFromMemory(view, settings); })();
  });
  nb::class_<Model>(module, "Model")
      .def("inputs", InputsOf)
      .def("outputs", &Model::outputs)
      .def("parameters", [](const Model& model) { return FromArrays(model.parameters()); })
      .def("run", Bind(&Model::Run))
      .def("grad", Bind(&Model::Grad))
      .def("jvp", Bind(&Model::Jvp))
      .def("hvp", Bind(&Model::Hvp))
      .def("jacobian", Bind(&Model::Jacobian))
      .def("hessian", Bind(&Model::Hessian))
      .def("with_gradients", Bind(&Model::WithGradients))
      .def("with_weights", Bind(&Model::WithWeights))
      .def("with_weights_file", Bind(&Model::WithWeightsFile))
      .def("with_loss", Bind(&Model::WithLoss))
      .def("with_op", WithOp)
      .def("with_plugin", Bind(&Model::WithPlugin))
      .def("with_function", Bind(&Model::WithFunction))
      .def("save", Bind(&Model::Save))
      .def("check", CheckModel)
      .def("predict", PredictRows)
      .def("evaluate", EvaluateModel)
      .def("train", TrainModel, nb::arg("data"), nb::arg("options"), nb::arg("on_step").none(),
           nb::arg("on_epoch").none(), nb::arg("kept"));
}

void DefineTrainer(nb::module_& module) {
  module.def("create_trainer", Bind(Trainer::Create));
  nb::class_<Trainer>(module, "Trainer")
      .def("step", Releasing<Trainer, Arrays, Options>(
                       [](Trainer handle, const Arrays& batch, const Options& options) {
                         return handle.Step(batch, options);
                       }))
      .def("model", Bind(&Trainer::model));
}

void DefineBuilder(nb::module_& module) {
  using Name = const std::string&;
  nb::class_<Builder>(module, "Builder")
      .def(nb::init<>())
      .def(nb::init<const Model&>())
      .def("untyped_input", [](Builder& self, Name name) { return self.Input(name); })
      .def("input",
           [](Builder& self, Name name, Name dtype, const Ints& shape) {
             return self.Input(name, ToElementType(dtype), {shape.begin(), shape.end()});
           })
      .def("constant", [](Builder& self, Name name,
                          nb::handle values) { return self.Constant(name, ToArray(values, name)); })
      .def("parameter",
           [](Builder& self, Name name, nb::handle values) {
             return self.Parameter(name, ToArray(values, name));
           })
      .def("new_parameter",
           [](Builder& self, Name name, Name dtype, const Ints& shape, Name initializer) {
             return self.NewParameter(name, ToElementType(dtype), {shape.begin(), shape.end()},
                                      initializer);
           })
      .def("apply",
           [](Builder& self, Name op, const Strings& inputs, const nb::dict& attributes,
              Name output) { return self.Apply(op, inputs, ToOptions(attributes), output); })
      .def(
          "node",
          [](Builder& self, Name op, const Strings& inputs, const Strings& outputs,
             const nb::dict& attributes) { self.Node(op, inputs, outputs, ToOptions(attributes)); })
      .def("gradient", &Builder::Gradient)
      .def("has", &Builder::Has)
      .def("output", &Builder::Output)
      .def("loss", &Builder::Loss)
      // With the GIL, which is all that keeps other threads from changing the builder.
      .def("build", [](const Builder& self, const nb::dict& options) {
        const Model model = ValueOrRaise(self.Build(ToOptions(options)));
        Warn(model.TakeWarnings());
        return model;
      });
}

}  // namespace
}  // namespace flatgrad::python

NB_MODULE(_native, module) {
  using namespace flatgrad::python;
  // A custom op's function often refers, through its module's globals, to the model that holds it.
  nb::set_leak_warnings(false);
  module.attr("__version__") = FLATGRAD_VERSION;
  nb::class_<flatgrad::Cancellation>(module, "Cancellation",
                                     "Stops the calls that get it as their option `cancel`.")
      .def(nb::init<>())
      .def("cancel", &flatgrad::Cancellation::Cancel, "Safe from any thread.");
  DefineDataFrame(module);
  DefineGpuArray(module);
  DefineModel(module);
  DefineTrainer(module);
  DefineBuilder(module);
  module.def("load_arrays", Bind(flatgrad::LoadArrays));
  module.def("save_arrays", Bind(flatgrad::SaveArrays));
}
