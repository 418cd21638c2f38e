#include "api/cpp/job.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "api/cpp/boundary.h"
#include "api/cpp/custom_ops.h"
#include "base/joined.h"
#include "graph/stowage.h"
#include "io/arrays/array_file.h"
#include "io/arrays/weight_shards.h"
#include "io/data/samples/arrays.h"
#include "io/files/input_file.h"
#include "io/models/beside/text_configs.h"
#include "io/models/model_file.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/train/records/checkpoint_model.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/heads/new_head.h"
#include "runtime/transform/heads/text_classifier.h"
#include "runtime/transform/modes/random_key.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/first_weights.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/weights/load_weights.h"
#include "runtime/transform/weights/module_weights.h"

namespace flatgrad::api {
namespace {

std::string Absolute(const std::string& path) {
  std::error_code error;
  return std::filesystem::absolute(path, error);
}

NamedTensors WeightsIn(const Names& shards, const Graph& graph) {
  if constexpr (Keeps("data")) {  // It also knows NAME=FILE, globs and nameless arrays.
    const Names known = runtime::WeightNames(graph);
    runtime::Receivers receivers{"parameter", known, known};
    receivers.required = runtime::NamesOf(graph, graph.LeavesOf(LeafKind::kParameter));
    receivers.wants_all = true;
    return runtime::LoadSources(shards, receivers).arrays;
  }
  NamedTensors arrays;
  for (const std::string& shard : shards) arrays.merge(OrRefuse(LoadArrayFile(shard)));
  return arrays;
}

// The two kinds of names differ only for an imported model, whose checkpoint has the graph's.
void TakeCheckpointsWeights(const SharedBytes& bytes, absl::Span<const ValueId> new_head,
                            Job& job) {
  const runtime::Checkpoint checkpoint = runtime::ReadCheckpoint(bytes);
  const Graph theirs = runtime::ModelIn(checkpoint);
  const std::vector<const Leaf*> ours = runtime::IndexLeaves(job.graph);
  NamedTensors weights;
  bool is_same_model = true;
  for (const Leaf& leaf : theirs.leaves) {
    const std::string& name = theirs.NameOf(leaf.value);
    if (leaf.kind != LeafKind::kParameter && !checkpoint.state.weights.contains(name)) continue;
    const ValueId value = job.graph.Find(name);
    is_same_model &= value != kNoValue && ours[value] != nullptr &&
                     ours[value]->kind != LeafKind::kInput && ours[value]->shape == leaf.shape;
    if (leaf.data) weights[name] = leaf.data;
  }
  Require(!weights.empty(), "it holds no weights.");
  if (is_same_model) return runtime::SetWeights(job.graph, weights);
  runtime::LoadWeights(job.graph, runtime::ModuleWeightsOf(theirs), new_head, job.warnings);
}

}  // namespace

void Job::Read(const SharedBytes& bytes) {
  if (!runtime::LooksLikeCheckpoint(bytes.view)) {
    graph = OrRefuse(ReadGraph(bytes));
    return;
  }
  const runtime::Checkpoint found = runtime::ReadCheckpoint(bytes);
  graph = runtime::ModelIn(found);
  checkpoint = runtime::Describe(found);
  if (found.model) return;
  warnings.emplace_back(
      "this checkpoint is from a release that kept the trained weights and not the model. To run "
      "them, load the model and give the checkpoint to --weights.");
}

void Job::Read(const std::string& path) {
  if (runtime::IsCheckpointFile(path)) {
    heritage.files.ReadsAllOpenedBy([&] { About(path, [&] { Read(ReadFile(path)); }); });
    return ShowWarnings();
  }
  heritage.files.ReadsAllOpenedBy([&] { graph = OrRefuse(LoadGraph(path)); });
  heritage.path = Absolute(path);
}

void Job::Adapt(const Settings& settings) {
  const ModelOptions& model = settings.model;
  for (const std::string& path : model.plugins) AddPlugin(path);
  std::vector<ValueId> head;
  OnModel([&] {
    StateBatchAxes(graph, model.batch_axes);
    if (const std::string& path = settings.data.text.tokenizer; !path.empty()) {
      RequireText();
      heritage.files.Reads(path);
      StateTokenizer(graph, path);
    }
    if (model.classes == 0) return;
    const runtime::SessionEvaluator evaluator;
    const auto text = runtime::FindTextOutput(graph, settings.request.head, evaluator);
    const ValueId output =
        text ? text->value : runtime::ChooseOneOutput(graph, settings.request.head, evaluator);
    head = text && !text->is_head
               ? runtime::AppendClassifier(graph, output, model.classes, evaluator)
               : runtime::ReplaceHead(graph, output, model.classes, settings.Seed(), evaluator);
  });
  for (const ValueId value : head) heritage.changed.insert(graph.NameOf(value));
  if (!model.weights.empty()) ReadWeights(model.weights, head);
}

void Job::Initialize(uint64_t seed) {
  OnModel([&] { InitializeParameters(graph, seed); });
  runtime::SeedRandomNodes(graph, seed);
  heritage.draws = std::make_shared<Draws>();
  heritage.draws->seed = seed;
  MakeWeightsStowable(graph);
}

void Job::AddLoss(const std::string& kind, const Settings& settings, bool named) {
  const RequestOptions& asked = settings.request;
  const Arrays* example = settings.job.example;
  const runtime::SessionEvaluator evaluator;
  const ValueId output = runtime::ChooseOneOutput(graph, asked.head, evaluator);
  runtime::AttachLoss(graph, {kind, output, asked.labels, /*adds=*/true, asked.loss, named},
                      example != nullptr ? Borrowed(*example, "array") : NamedTensors(), evaluator);
}

void Job::AddOps(const std::vector<CustomOp>& ops) {
  heritage.ops = Joined(std::move(heritage.ops), ops);
  graph.custom_ops = RegistryOf(heritage.ops);
}

void Job::AddPlugin(const std::string& path) {
  heritage.files.ReadsAllOpenedBy([&] { AddOps(LoadPlugin(path)); });
}

void Job::ReadWeights(const Names& sources, absl::Span<const ValueId> new_head) {
  if (std::ranges::any_of(sources, runtime::IsCheckpointFile)) {
    if (sources.size() > 1) {
      for (const std::string& source : sources) ReadWeights({source}, new_head);
    } else {
      heritage.files.ReadsAllOpenedBy([&] {
        About(sources[0], [&] { TakeCheckpointsWeights(ReadFile(sources[0]), new_head, *this); });
      });
    }
    heritage.weights_path.clear();
    return ShowWarnings();
  }
  RequireArrayFiles();
  NamedTensors arrays;
  heritage.files.ReadsAllOpenedBy([&] {
    for (const std::string& source : sources) {
      const Names shards = WeightShards(source);
      for (auto& [key, array] : WeightsIn(shards, graph)) arrays[key] = std::move(array);
      // Saving over one of several files would leave the others stale.
      const bool is_alone = sources.size() == 1 && shards.size() == 1;
      heritage.weights_path = is_alone ? Absolute(source) : "";
    }
  });
  About(absl::StrJoin(sources, ", "), [&] {
    Require(!arrays.empty(), "it holds no arrays.");
    runtime::LoadWeights(graph, arrays, new_head, warnings);
  });
  ShowWarnings();
}

void Job::OnData(const runtime::Sources& sources, absl::FunctionRef<void()> work) const {
  RequireDataFiles();
  const absl::Status status = GuardedStatus(work);
  if (status.ok()) return;
  const auto starts_it = [&](const std::string& path) {
    return absl::StartsWith(status.message(), path);
  };
  if (std::ranges::any_of(sources.Paths(), starts_it)) OrRefuse(status);
  OnModel([&] { OrRefuse(status); });
}

void Job::ShowWarnings() {
  if (warn) warn(std::exchange(warnings, {}));
}

}  // namespace flatgrad::api
