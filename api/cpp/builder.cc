#include "flatgrad/builder.h"

#include "api/cpp/model_state.h"
#include "graph/graph_builder.h"

namespace flatgrad {
namespace {

std::vector<absl::string_view> Views(absl::Span<const std::string> names) {
  return {names.begin(), names.end()};
}

}  // namespace

struct Builder::State {
  // Keeps the first error for Build.
  void Try(absl::FunctionRef<void()> work) { status.Update(api::Entry(work)); }

  GraphBuilder graph;
  absl::Status status;
};

Builder::Builder() : state_(std::make_unique<State>()) {}
Builder::~Builder() = default;

std::string Builder::Input(const std::string& name, ElementType dtype, const Sizes& shape) {
  state_->Try([&] { state_->graph.Input(name, api::ToDType(dtype), shape); });
  return name;
}

std::string Builder::Input(const std::string& name) {
  state_->Try([&] { state_->graph.Input(name); });
  return name;
}

std::string Builder::Constant(const std::string& name, const Array& values) {
  state_->Try(
      [&] { state_->graph.Constant(name, api::Borrowed(values, "constant", name).Clone()); });
  return name;
}

std::string Builder::Parameter(const std::string& name, const Array& values) {
  state_->Try(
      [&] { state_->graph.Parameter(name, api::Borrowed(values, "parameter", name).Clone()); });
  return name;
}

std::string Builder::NewParameter(const std::string& name, ElementType dtype, const Sizes& shape,
                                  const std::string& initializer) {
  state_->Try([&] { state_->graph.Parameter(name, {api::ToDType(dtype), shape}, initializer); });
  return name;
}

std::string Builder::Apply(const std::string& op, absl::Span<const std::string> inputs,
                           const Options& attributes, const std::string& output) {
  std::string name = output;
  state_->Try(
      [&] { name = state_->graph.Apply(op, Views(inputs), output, api::ToAttrs(attributes)); });
  return name;
}

void Builder::Node(const std::string& op, absl::Span<const std::string> inputs,
                   absl::Span<const std::string> outputs, const Options& attributes) {
  state_->Try(
      [&] { state_->graph.AddNode(op, Views(inputs), Views(outputs), api::ToAttrs(attributes)); });
}

void Builder::Output(const std::string& name) {
  state_->Try([&] { state_->graph.Output(name); });
}

void Builder::Loss(const std::string& name) {
  state_->Try([&] { state_->graph.Loss(name); });
}

absl::StatusOr<Model> Builder::Build(const Options& options) const {
  return api::Entry([&] {
    OrRefuse(state_->status);
    return api::FinishLoading({OrRefuse(GraphBuilder(state_->graph).Build())},
                              {options, api::kLoad});
  });
}

}  // namespace flatgrad
