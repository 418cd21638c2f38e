#include "flatgrad/builder.h"

#include "absl/container/flat_hash_set.h"
#include "api/cpp/model_state.h"
#include "graph/graph_builder.h"
#include "graph/origin.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/recognise/stabilise.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad {
namespace {

std::vector<absl::string_view> Views(absl::Span<const std::string> names) {
  return {names.begin(), names.end()};
}

}  // namespace

struct Builder::State {
  // Keeps the first error for Build.
  void Try(absl::FunctionRef<void()> work) { status.Update(api::Entry(work)); }
  // The same for work that defines a value.
  std::string Define(const std::string& name, absl::FunctionRef<void()> work) {
    Try([&] {
      work();
      names.insert(name);
    });
    return name;
  }

  GraphBuilder graph;
  std::shared_ptr<const Origin> origin;
  absl::flat_hash_set<std::string> names;
  api::Heritage heritage;
  bool adds_outputs = false;
  absl::Status status;
};

Builder::Builder() : state_(std::make_unique<State>()) {}
Builder::Builder(const Model& model) : Builder() {
  state_->Try([&] {
    const api::ModelState& start = api::ModelState::Of(model);
    state_->graph = GraphBuilder(start.graph);
    state_->heritage = start.heritage;
    for (const ValueId value : runtime::AllValues(start.graph))
      state_->names.insert(start.graph.NameOf(value));
  });
}
Builder::~Builder() = default;

std::string Builder::Input(const std::string& name, ElementType dtype, const Sizes& shape) {
  return state_->Define(name, [&] { state_->graph.Input(name, api::ToDType(dtype), shape); });
}

std::string Builder::Input(const std::string& name) {
  return state_->Define(name, [&] { state_->graph.Input(name); });
}

std::string Builder::Constant(const std::string& name, const Array& values) {
  return state_->Define(
      name, [&] { state_->graph.Constant(name, api::Borrowed(values, "constant", name).Clone()); });
}

std::string Builder::Parameter(const std::string& name, const Array& values) {
  return state_->Define(name, [&] {
    state_->graph.Parameter(name, api::Borrowed(values, "parameter", name).Clone());
  });
}

std::string Builder::NewParameter(const std::string& name, ElementType dtype, const Sizes& shape,
                                  const std::string& initializer) {
  return state_->Define(name, [&] {
    state_->graph.Parameter(name, {api::ToDType(dtype), shape}, initializer);
  });
}

std::string Builder::Apply(const std::string& op, absl::Span<const std::string> inputs,
                           const Options& attributes, const std::string& output) {
  std::string name = output;
  return state_->Define(name, [&] {
    name = state_->graph.Apply(op, Views(inputs), output, api::ToAttrs(attributes));
  });
}

void Builder::Node(const std::string& op, absl::Span<const std::string> inputs,
                   absl::Span<const std::string> outputs, const Options& attributes) {
  state_->Try([&] {
    state_->graph.AddNode(op, Views(inputs), Views(outputs), api::ToAttrs(attributes));
    state_->names.insert(outputs.begin(), outputs.end());
  });
}

void Builder::SetOrigin(const std::string& source, const std::string& module,
                        const std::string& code) {
  state_->Try([&] {
    state_->origin = MakeOrigin(module, source, code, state_->origin);
    state_->graph.SetOrigin(state_->origin);
  });
}

std::string Builder::Gradient(const std::string& value, const std::string& wrt,
                              const std::string& output) {
  std::string name = output;
  return state_->Define(name, [&] {
    Graph graph = OrRefuse(GraphBuilder(state_->graph).Build());
    const std::vector<ValueId> ends = runtime::FindValues(graph, {value});
    const std::vector<ValueId> sources = runtime::FindValues(graph, {wrt});
    Require(sources.size() == 1, Quoted(wrt), " names ", sources.size(),
            " values, but a gradient is for one.");
    runtime::Stabilise(graph, sources);
    const std::string gradient =
        graph.NameOf(runtime::AppendGradients(graph, runtime::SeedsFor(ends), sources)[0]);
    state_->graph = GraphBuilder(std::move(graph));
    state_->graph.SetOrigin(state_->origin);
    name = output.empty() ? gradient : state_->graph.Apply("identity", {gradient}, output);
  });
}

bool Builder::Has(const std::string& name) const { return state_->names.contains(name); }

void Builder::Output(const std::string& name) {
  state_->adds_outputs = true;
  state_->Try([&] { state_->graph.Output(name); });
}

void Builder::Loss(const std::string& name) {
  state_->Try([&] { state_->graph.Loss(name); });
}

absl::StatusOr<Model> Builder::Build(const Options& options) const {
  return api::Entry([&] {
    OrRefuse(state_->status);
    api::Job job{OrRefuse(GraphBuilder(state_->graph).Build()), state_->heritage};
    if (state_->adds_outputs) job.graph.source = nullptr;  // Its ONNX file lacks them.
    return api::FinishLoading(std::move(job), {options, api::kLoad});
  });
}

}  // namespace flatgrad
