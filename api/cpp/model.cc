// Loading and saving models, and making one from another.
#include <filesystem>

#include "api/cpp/custom_ops.h"
#include "api/cpp/model_state.h"
#include "api/cpp/option_reader.h"
#include "api/cpp/saving.h"
#include "graph/trimming.h"
#include "io/arrays/array_file.h"
#include "io/models/model_file.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/heads/new_head.h"
#include "runtime/transform/modes/random_key.h"
#include "runtime/transform/signature/batch_axes.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/first_weights.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/weights/function_parameters.h"
#include "runtime/transform/weights/load_weights.h"
#include "runtime/transform/weights/module_weights.h"

namespace flatgrad {
namespace api {

Model MakeModel(Graph graph, Heritage heritage) {
  auto state = std::make_shared<ModelState>();
  DescribeFromNodes(graph);
  state->graph = std::move(graph);
  state->heritage = std::move(heritage);
  state->leaves = runtime::IndexLeaves(state->graph);
  return ModelState::Wrap(std::move(state));
}

Model WithNewWeights(const ModelState& model, Graph graph) {
  Heritage heritage = model.heritage;
  for (const Leaf& leaf : graph.leaves) {
    const std::string& name = graph.NameOf(leaf.value);
    const ValueId value = model.graph.Find(name);
    if (value == kNoValue || model.leaves[value] == nullptr) continue;
    const Tensor& old = model.leaves[value]->data;
    if (old.data() != leaf.data.data() && !old.Identical(leaf.data)) heritage.changed.insert(name);
  }
  return MakeModel(std::move(graph), std::move(heritage));
}

Model FinishLoading(Graph graph, Heritage heritage, OptionReader& options) {
  uint64_t seed = 0;
  int64_t classes = 0;
  std::string head;
  std::vector<std::string> batch_axes;
  options.Read("seed", seed);
  options.Read("new_head", classes, 1, std::numeric_limits<int32_t>::max());
  options.Read("to", head);
  options.Read("batch_axis", batch_axes);
  options.Finish();
  StateBatchAxes(graph, batch_axes);
  if (classes > 0) {
    const ValueId output = runtime::ChooseOneOutput(graph, head, runtime::SessionEvaluator());
    for (const ValueId value :
         runtime::ReplaceHead(graph, output, classes, seed, runtime::SessionEvaluator())) {
      heritage.changed.insert(graph.NameOf(value));
    }
  }
  InitializeParameters(graph, seed);
  runtime::SeedRandomNodes(graph, seed);
  return MakeModel(std::move(graph), std::move(heritage));
}

}  // namespace api

namespace {

using api::Entry;

[[gnu::always_inline]] inline void RequireArrayFiles() {
  if constexpr (!Keeps("arrays")) RefuseLeftOut("the code for files of arrays", "arrays");
}

Model WithOps(const api::ModelState& state, absl::FunctionRef<std::vector<CustomOp>()> load) {
  api::Heritage heritage = state.heritage;
  std::vector<CustomOp> ops;
  heritage.files.ReadsAllOpenedBy([&] { ops = load(); });
  std::ranges::move(ops, std::back_inserter(heritage.ops));
  Graph graph = state.graph;
  graph.custom_ops = api::RegistryOf(heritage.ops);
  return api::MakeModel(std::move(graph), std::move(heritage));
}

Arrays ChangedWeights(const api::ModelState& state) {
  Require(!state.heritage.changed.empty(), "no weight has changed since the model was loaded.");
  return api::ReadOnlyArrays(runtime::ModuleWeightsOf(state.graph, &state.heritage.changed));
}

}  // namespace

absl::StatusOr<Model> Model::Load(const std::string& path, const Options& options) {
  return Entry([&] {
    api::OptionReader reader(options);
    Graph graph;
    api::Heritage heritage{std::filesystem::absolute(path)};
    heritage.files.ReadsAllOpenedBy([&] { graph = OrRefuse(LoadGraph(path)); });
    return api::FinishLoading(std::move(graph), std::move(heritage), reader);
  });
}

absl::StatusOr<Model> Model::LoadFromMemory(absl::string_view bytes, const Options& options) {
  return Entry([&] {
    Require(bytes.data() != nullptr, "the model's bytes are a null pointer.");
    api::OptionReader reader(options);
    bool borrow = false;
    reader.Read("borrow", borrow);
    const SharedBytes shared = borrow ? SharedBytes{bytes} : SharedBytes::Own(std::string(bytes));
    return api::FinishLoading(OrRefuse(ReadGraph(shared)), {}, reader);
  });
}

std::vector<InputInfo> Model::inputs() const {
  std::vector<InputInfo> inputs;
  for (const Leaf& leaf : state_->graph.leaves) {
    if (leaf.kind != LeafKind::kInput) continue;
    inputs.push_back({state_->graph.NameOf(leaf.value), std::nullopt, leaf.shape});
    if (leaf.dtype) inputs.back().dtype = api::ToElementType(*leaf.dtype);
  }
  return inputs;
}

std::vector<std::string> Model::outputs() const {
  return runtime::NamesOf(state_->graph, runtime::Distinct(state_->graph.outputs));
}

Arrays Model::parameters() const { return api::ReadOnlyArrays(runtime::WeightsOf(state_->graph)); }

absl::StatusOr<Model> Model::WithWeights(const Arrays& weights) const {
  return Entry([&] {
    Graph graph = state_->graph;
    NamedTensors copies = api::Borrowed(weights, "weights");
    for (auto& [name, tensor] : copies) tensor = tensor.Clone();
    runtime::Warnings warnings;
    runtime::LoadWeights(graph, copies, {}, warnings);
    Model model = api::WithNewWeights(*state_, std::move(graph));
    model.state_->warnings.Add(warnings);
    return model;
  });
}

absl::StatusOr<Model> Model::WithLoss(const std::string& kind, const Options& options) const {
  return Entry([&] {
    runtime::LossChoice choice{.kind = kind, .adds = true};
    std::string output;
    const Arrays* example = nullptr;
    api::OptionReader reader(options);
    reader.Read("to", output);
    reader.Read("labels", choice.labels);
    reader.Read("example", example);
    reader.Finish();
    Graph graph = state_->graph;
    choice.output = runtime::ChooseOneOutput(graph, output, runtime::SessionEvaluator());
    runtime::AttachLoss(graph, choice,
                        example != nullptr ? api::Borrowed(*example, "array") : NamedTensors(),
                        runtime::SessionEvaluator());
    return api::MakeModel(std::move(graph), state_->heritage);
  });
}

absl::StatusOr<Model> Model::WithOp(CustomOp op) const {
  return Entry([&] { return WithOps(*state_, [&] { return std::vector{std::move(op)}; }); });
}

absl::StatusOr<Model> Model::WithPlugin(const std::string& path) const {
  return Entry([&] { return WithOps(*state_, [&] { return api::LoadPlugin(path); }); });
}

absl::StatusOr<Model> Model::WithFunction(const std::string& name, const Model& body) const {
  return Entry([&] {
    Graph graph = state_->graph;
    api::Heritage heritage = state_->heritage;
    graph.source = nullptr;
    for (const std::string& path : body.state_->heritage.files.inputs()) heritage.files.Reads(path);
    runtime::AddFunction(graph, name, body.state_->graph, heritage.function_parameters);
    return api::MakeModel(std::move(graph), std::move(heritage));
  });
}

absl::Status Model::Save(const std::string& path, const Options& options) const {
  return Entry([&] {
    bool only_trained = false;
    api::OptionReader reader(options);
    reader.Read("only_trained", only_trained);
    reader.Finish();
    const api::Heritage& heritage = state_->heritage;
    JobFiles(heritage.files)
        .WritesOver(path, api::NamesWeightsFile(path) ? heritage.weights_path : heritage.path);
    state_->warnings.Add(api::WarningsOfSaving(state_->graph, path));
    if (!only_trained) return api::SaveModel(state_->graph, path, heritage.files);
    Require(api::NamesWeightsFile(path), path,
            ": the trained weights alone go in .safetensors or .npz.");
    OrRefuse(SaveArrays(ChangedWeights(*state_), path));
  });
}

absl::StatusOr<Arrays> LoadArrays(const std::string& path) {
  return Entry([&] {
    RequireArrayFiles();
    return api::ReadOnlyArrays(OrRefuse(LoadArrayFile(path)));
  });
}

absl::Status SaveArrays(const Arrays& arrays, const std::string& path) {
  return Entry([&] {
    RequireArrayFiles();
    OrRefuse(SaveArrayFile(api::Borrowed(arrays, "array"), path));
  });
}

}  // namespace flatgrad
