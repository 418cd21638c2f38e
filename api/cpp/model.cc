// Loading and saving models, and making one from another.
#include <algorithm>

#include "api/cpp/asking.h"
#include "api/cpp/model_state.h"
#include "api/cpp/saving.h"
#include "graph/stowage.h"
#include "io/arrays/array_file.h"
#include "io/models/fg/fg.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/weights/function_parameters.h"
#include "runtime/transform/weights/load_weights.h"
#include "runtime/transform/weights/module_weights.h"

namespace flatgrad {
namespace api {

namespace {

std::shared_ptr<ModelState> StateOf(Job&& job) {
  auto state = std::make_shared<ModelState>();
  DescribeFromNodes(job.graph);
  MakeWeightsStowable(job.graph);
  state->graph = std::move(job.graph);
  state->heritage = std::move(job.heritage);
  state->leaves = runtime::IndexLeaves(state->graph);
  state->warnings.Add(std::exchange(job.warnings, {}));
  return state;
}

void NoteChangedWeights(Job& job, const ModelState& model) {
  for (const Leaf& leaf : job.graph.leaves) {
    const std::string& name = job.graph.NameOf(leaf.value);
    const ValueId value = model.graph.Find(name);
    if (value == kNoValue || model.leaves[value] == nullptr) continue;
    if (!model.leaves[value]->data.Identical(leaf.data)) job.heritage.changed.insert(name);
  }
}

}  // namespace

Model MakeModel(Job&& job) { return ModelState::Wrap(StateOf(std::move(job))); }

Model MakeModel(Job&& job, const ModelState& model) {
  NoteChangedWeights(job, model);
  return MakeModel(std::move(job));
}

Model MakeSnapshot(Job&& job, const ModelState& model, const NamedTensors& trained,
                   std::shared_ptr<PreparedCalls> calls) {
  NoteChangedWeights(job, model);
  const std::shared_ptr<ModelState> state = StateOf(std::move(job));
  state->calls = std::move(calls);
  for (const Leaf& leaf : state->graph.leaves) {
    if (trained.contains(state->graph.NameOf(leaf.value))) state->trained.push_back(leaf.value);
  }
  std::ranges::sort(state->trained);
  return ModelState::Wrap(state);
}

absl::StatusOr<Model> ModelState::With(absl::FunctionRef<void(Job&)> change) const {
  return Entry([&] {
    Job job{graph, heritage};
    change(job);
    return MakeModel(std::move(job), *this);
  });
}

Model FinishLoading(Job&& job, const Settings& settings) {
  job.Adapt(settings);
  job.Initialize(settings.Seed());
  return MakeModel(std::move(job));
}

}  // namespace api

namespace {

using api::Entry;
using api::Job;
using api::Settings;

Arrays ChangedWeights(const api::ModelState& state) {
  Require(!state.heritage.changed.empty(), "no weight has changed since the model was loaded.");
  return api::ReadOnlyArrays(runtime::ModuleWeightsOf(state.graph, &state.heritage.changed));
}

}  // namespace

absl::StatusOr<Model> Model::Load(const std::string& path, const Options& options) {
  return Entry([&] {
    const Settings settings(options, api::kLoad);
    Job job;
    job.Read(path);
    return api::FinishLoading(std::move(job), settings);
  });
}

absl::StatusOr<Model> Model::LoadFromMemory(absl::string_view bytes, const Options& options) {
  return Entry([&] {
    Require(bytes.data() != nullptr, "the model's bytes are a null pointer.");
    const Settings settings(options, api::kLoad | api::kFromMemory);
    const SharedBytes shared =
        settings.model.borrow ? SharedBytes{bytes} : SharedBytes::Own(std::string(bytes));
    Job job;
    job.Read(shared);
    return api::FinishLoading(std::move(job), settings);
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

absl::StatusOr<Model> Model::WithGradients(const Options& options) const {
  return state_->With([&](Job& job) {
    const Settings settings(options, api::kWithGradients);
    api::Asking asking(job, settings, api::Feeding::kNever);
    job.graph = *asking.Request(api::kGrad, /*savable=*/true).request.graph;
    job.graph.source = nullptr;  // Its ONNX file has no gradients.
  });
}

absl::StatusOr<Model> Model::WithWeights(const Arrays& weights) const {
  return state_->With([&](Job& job) {
    NamedTensors copies = api::Borrowed(weights, "weights");
    for (auto& [name, tensor] : copies) tensor = tensor.Clone();
    runtime::LoadWeights(job.graph, copies, {}, job.warnings);
  });
}

absl::StatusOr<Model> Model::WithWeightsFile(const std::string& path) const {
  return state_->With([&](Job& job) { job.ReadWeights({path}, {{}, api::kLoad}); });
}

absl::StatusOr<Model> Model::WithLoss(const std::string& kind, const Options& options) const {
  return state_->With([&](Job& job) {
    job.AddLoss(kind, {options, api::kWithLoss}, options.contains("labels"));
  });
}

absl::StatusOr<Model> Model::WithOp(CustomOp op) const {
  return state_->With([&](Job& job) { job.AddOps({std::move(op)}); });
}

absl::StatusOr<Model> Model::WithPlugin(const std::string& path) const {
  return state_->With([&](Job& job) { job.AddPlugin(path); });
}

absl::StatusOr<Model> Model::WithFunction(const std::string& name, const Model& body) const {
  return state_->With([&](Job& job) {
    job.graph.source = nullptr;
    api::Heritage& heritage = job.heritage;
    for (const std::string& path : body.state_->heritage.files.inputs()) heritage.files.Reads(path);
    runtime::AddFunction(job.graph, name, body.state_->graph, heritage.function_parameters);
  });
}

absl::Status Model::Save(const std::string& path, const Options& options) const {
  return Entry([&] {
    const api::JobOptions asked = Settings(options, api::kSave).job;
    const api::Heritage& heritage = state_->heritage;
    JobFiles files = heritage.files;
    api::ClaimOutput(state_->graph, path,
                     api::NamesWeightsFile(path) ? heritage.weights_path : heritage.path, files);
    state_->warnings.Add(api::WarningsOfSaving(state_->graph, path));
    if (!asked.only_trained || api::SavesAdapter(state_->graph, path)) {
      const NamedTensors example =
          asked.example != nullptr ? api::Borrowed(*asked.example, "array") : NamedTensors();
      return state_->warnings.Add(api::SaveModel(api::SavesAdapter(state_->graph, path)
                                                     ? state_->graph
                                                     : WithResidentWeights(state_->graph),
                                                 path, heritage.files, example));
    }
    Require(api::NamesWeightsFile(path), path,
            ": the trained weights alone go in .safetensors or .npz.");
    OrRefuse(SaveArrays(ChangedWeights(*state_), path));
  });
}

absl::StatusOr<std::string> Model::SaveToMemory() const {
  return Entry([&] {
    const Graph graph = WithResidentWeights(state_->graph);
    return api::WrittenBytes([&](ByteSink sink) { WriteFg(graph, sink); });
  });
}

absl::StatusOr<Arrays> LoadArrays(const std::string& path) {
  return Entry([&] {
    api::RequireArrayFiles();
    return api::ReadOnlyArrays(OrRefuse(LoadArrayFile(path)));
  });
}

absl::Status SaveArrays(const Arrays& arrays, const std::string& path) {
  return Entry([&] {
    api::RequireArrayFiles();
    OrRefuse(SaveArrayFile(api::Borrowed(arrays, "array"), path));
  });
}

}  // namespace flatgrad
