// flatgrad._native: the C++ API with positional arguments, and without the GIL while it works. The
// package's Python files give it keywords, types and documentation.
#include "api/cpp/model_state.h"
#include "api/python/calls.h"
#include "api/python/gpu_array.h"
#include "api/python/tables.h"
#include "graph/signature.h"
#include "io/data/text/model_tokenizer.h"
#include "runtime/transform/heads/attach_loss.h"

namespace flatgrad::python {
namespace {

using Ints = std::vector<int64_t>;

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

nb::tuple CheckModel(const Model& model, nb::handle inputs, const nb::dict& options) {
  absl::StatusOr<CheckReport> (*check)(const Model&, const Arrays&, const Options&) = Check;
  const CheckReport report = Bind(check)(model, inputs, options);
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
      .def("explain", ExplainSamples)
      .def("evaluate", EvaluateModel)
      .def("save_to_memory", Bind(&Model::SaveToMemory))
      .def("takes_text",
           [](const Model& model) {
             const Graph& graph = api::ModelState::Of(model).graph;
             return graph.signature().preparation.text && text::HasTokenizer(graph);
           })
      .def("has_usual_loss",
           [](const Model& model, nb::handle labels) {
             return !runtime::UsualLoss(api::ModelState::Of(model).graph, ToText(labels)).empty();
           })
      .def("has_custom_ops",
           [](const Model& model) { return !api::ModelState::Of(model).heritage.ops.empty(); });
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
      .def("set_origin", &Builder::SetOrigin)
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
  DefineTraining(module);
  DefineLayer(module);
  DefineRecorded(module);
  DefineGenerating(module);
  module.def("set_threads", [](int count) { usual_threads = count; });
  module.def("get_threads", [] {
    return ValueOrRaise(
        Working([] { return flatgrad::api::Entry(flatgrad::runtime::ArenaThreads); }));
  });
  DefineBuilder(module);
  module.def("load_arrays", Bind(flatgrad::LoadArrays));
  module.def("save_arrays", Bind(flatgrad::SaveArrays));
}
