#include "api/cpp/job.h"

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "api/cpp/boundary.h"
#include "api/cpp/custom_ops.h"
#include "base/joined.h"
#include "graph/signature.h"
#include "graph/stowage.h"
#include "io/arrays/array_file.h"
#include "io/arrays/weight_shards.h"
#include "io/data/samples/arrays.h"
#include "io/files/input_file.h"
#include "io/files/paths.h"
#include "io/models/beside/adapter_files.h"
#include "io/models/beside/text_configs.h"
#include "io/models/model_file.h"
#include "runtime/train/data/trials.h"
#include "runtime/train/records/checkpoint_model.h"
#include "runtime/transform/adapters/attach.h"
#include "runtime/transform/adapters/float_head.h"
#include "runtime/transform/adapters/merge.h"
#include "runtime/transform/adapters/peft_weights.h"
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

void TakeAdapter(const PeftAdapter& adapter, const Settings& settings,
                 absl::Span<const ValueId> new_head, Job& job) {
  RequireAdapters();
  InitializeParameters(job.graph, settings.Seed());
  runtime::LoadPeftAdapter(job.graph, adapter, new_head, runtime::TrialsFor(settings.train),
                           job.warnings);
}

// The two kinds of names differ only for an imported model, whose checkpoint has the graph's.
void TakeCheckpointsWeights(const SharedBytes& bytes, const Settings& settings,
                            absl::Span<const ValueId> new_head, Job& job) {
  const runtime::Checkpoint checkpoint = runtime::ReadCheckpoint(bytes);
  const Graph theirs = runtime::ModelIn(checkpoint);
  if (theirs.signature().tensors.adapter) {
    RequireAdapters();
    return TakeAdapter(runtime::PeftAdapterOf(theirs), settings, new_head, job);
  }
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
    const runtime::SessionEvaluator evaluator = runtime::TrialsFor(settings.train);
    std::optional<runtime::TextOutput> text;
    if (graph.signature().preparation.text) {
      RequireText();
      text = runtime::FindTextOutput(graph, settings.request.head, evaluator);
    }
    const ValueId output =
        text ? text->value : runtime::ChooseOneOutput(graph, settings.request.head, evaluator);
    if (text && !text->is_head) {
      head = runtime::AppendClassifier(graph, output, model.classes, evaluator);
      return;
    }
    if constexpr (Keeps("lora")) {
      const std::vector<bool> needed = graph.Ancestors({output});
      runtime::GiveHeadsFloats(graph, evaluator,
                               [&](const runtime::Layer& layer) { return needed[layer.result]; });
    }
    head = runtime::ReplaceHead(graph, output, model.classes, settings.Seed(), evaluator);
  });
  for (const ValueId value : head) heritage.changed.insert(graph.NameOf(value));
  if (!model.weights.empty()) ReadWeights(model.weights, settings, head);
  if (settings.lora.merges) {
    RequireAdapters();
    OnModel([&] {
      const std::shared_ptr<const Adapter> adapter = graph.signature().tensors.adapter;
      Require(adapter != nullptr, "the model has no adapter to --merge. Name one with --weights.");
      runtime::MergeAdapter(graph, runtime::TrialsFor(settings.train));
      for (const Adapter::Layer& layer : adapter->layers) heritage.changed.insert(layer.weights);
      heritage.weights_path.clear();
    });
  }
  AddAdapter(settings);
}

void Job::AddAdapter(const Settings& settings) {
  if (settings.lora.rank == 0) return;
  RequireAdapters();
  // An adapter may not take the place of the weights that it was made for.
  if (!graph.signature().tensors.adapter) heritage.weights_path.clear();
  OnModel([&] {
    InitializeParameters(graph, settings.Seed());
    runtime::AttachNewAdapter(graph, settings.lora, settings.Seed(),
                              runtime::TrialsFor(settings.train));
  });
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
  const runtime::SessionEvaluator evaluator = runtime::TrialsFor(settings.train);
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

void Job::ReadWeights(const Names& sources, const Settings& settings,
                      absl::Span<const ValueId> new_head) {
  if (std::ranges::any_of(sources, runtime::IsCheckpointFile)) {
    if (sources.size() > 1) {
      for (const std::string& source : sources) ReadWeights({source}, settings, new_head);
    } else {
      heritage.files.ReadsAllOpenedBy([&] {
        About(sources[0],
              [&] { TakeCheckpointsWeights(ReadFile(sources[0]), settings, new_head, *this); });
      });
    }
    heritage.weights_path.clear();
    return ShowWarnings();
  }
  RequireArrayFiles();
  NamedTensors arrays;
  std::vector<std::pair<std::string, PeftAdapter>> adapters;
  heritage.files.ReadsAllOpenedBy([&] {
    for (const std::string& source : sources) {
      const std::string path = AdapterArraysIn(source);
      const Names shards = WeightShards(path);
      NamedTensors found = WeightsIn(shards, graph);
      if (IsPeftAdapter(found, path)) {
        RequireAdapters();
        adapters.emplace_back(path, ReadPeftAdapter(std::exchange(found, {}), path));
      }
      for (auto& [key, array] : found) arrays[key] = std::move(array);
      // Saving over one of several files would leave the others stale.
      const bool is_alone = sources.size() == 1 && shards.size() == 1;
      heritage.weights_path = is_alone ? Absolute(path) : "";
    }
  });
  About(absl::StrJoin(sources, ", "), [&] {
    Require(!arrays.empty() || !adapters.empty(), "it holds no arrays.");
    Require(adapters.size() < 2, "a model takes one adapter at a time. --merge each in turn.");
    if (!arrays.empty()) runtime::LoadWeights(graph, arrays, new_head, warnings);
  });
  for (const auto& named : adapters)
    About(named.first, [&] { TakeAdapter(named.second, settings, new_head, *this); });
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
