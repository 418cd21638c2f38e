#include "cli/model_flags.h"

#include <limits>

#include "absl/strings/str_join.h"
#include "api/cpp/custom_ops.h"
#include "api/cpp/saving.h"
#include "cli/console.h"
#include "io/arrays/weight_shards.h"
#include "io/models/model_file.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/heads/new_head.h"
#include "runtime/transform/modes/random_key.h"
#include "runtime/transform/signature/batch_axes.h"
#include "runtime/transform/values/feed.h"
#include "runtime/transform/values/first_weights.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/weights/load_weights.h"
#include "runtime/transform/weights/module_weights.h"

namespace flatgrad::cli {
namespace {

// All the files count as one set of weights, in which the later of two arrays counts.
void LoadWeights(Graph& graph, absl::Span<const std::string> sources,
                 absl::Span<const ValueId> head) {
  Receivers receivers{"parameter", runtime::WeightNames(graph)};
  receivers.wanted = receivers.known;
  receivers.wants_all = true;
  receivers.required = runtime::NamesOf(graph, graph.LeavesOf(LeafKind::kParameter));
  NamedTensors arrays;
  for (const std::string& source : sources) {
    LoadedArrays loaded = LoadSources(WeightShards(source), receivers);
    for (auto& [name, array] : loaded.arrays) arrays[name] = std::move(array);
  }
  runtime::Warnings warnings;
  About(absl::StrJoin(sources, ", "), [&] {
    Require(!arrays.empty(), "it holds no arrays.");
    runtime::LoadWeights(graph, arrays, head, warnings);
  });
  Warn(warnings);
}

}  // namespace

void ModelFlags::Declare(Flags& flags, const char* positional) {
  flags.Text(positional, "FILE", path, "A .fg file, its JSON form, ONNX or SameDiff");
  flags.Required(positional);
  flags.List("--weights", "FILE", weights,
             "Replace weights by name, from .safetensors or .npz, such as a PyTorch state_dict");
  flags.List("--plugin", "FILE", plugins, "A shared library of custom ops, which is trusted");
  flags.Integer("--seed", 0, std::numeric_limits<int64_t>::max(), seed,
                "Decides initializers' values, random nodes and the order of samples (default: 0)");
  flags.Integer("--new-head", 1, std::numeric_limits<int32_t>::max(), classes,
                "Replace the last layer by a new one for N classes");
  flags.List("--batch-axis", "[INPUT=]AXIS", batch_axes,
             "The axis along which an input has its samples (default: the model's, or 0)");
  flags.Text("--to", "NAME", head,
             "The value that gets a new head or a loss (default: the output)");
}

Graph ModelFlags::Load() const {
  Graph graph;
  files.ReadsAllOpenedBy([&] {
    graph = OrRefuse(LoadGraph(path));
    if (!plugins.empty()) graph.custom_ops = api::RegistryOfPlugins(plugins);
  });
  is_from_onnx = graph.source != nullptr;
  About(path, [&] { StateBatchAxes(graph, batch_axes); });
  std::vector<ValueId> replaced;
  if (classes > 0) {
    replaced = About(path, [&] {
      return runtime::ReplaceHead(
          graph, runtime::ChooseOneOutput(graph, head, runtime::SessionEvaluator()), classes,
          Seed(), runtime::SessionEvaluator());
    });
  }
  if (!weights.empty()) files.ReadsAllOpenedBy([&] { LoadWeights(graph, weights, replaced); });
  if (seed >= 0) About(path, [&] { InitializeParameters(graph, Seed()); });
  return graph;
}

Graph ModelFlags::LoadInitialized() const {
  Graph graph = Load();
  About(path, [&] { InitializeParameters(graph, Seed()); });
  runtime::SeedRandomNodes(graph, Seed());
  return graph;
}

void ModelFlags::CheckSavable(const std::string& output) const {
  api::RequireModelFormat(is_from_onnx, output);
  files.WritesOver(output, path);
}

void ModelFlags::Save(Graph graph, const std::string& output) const {
  if (api::NamesWeightsFile(output)) About(path, [&] { InitializeParameters(graph, Seed()); });
  api::SaveModel(graph, output, files);
}

void CheckOps(const Graph& graph, absl::Span<const ValueId> values) {
  runtime::Vocabulary(graph).Check(graph.Ancestors(values));
}

LoadedArrays LoadInputs(const std::string& model_path, const Graph& graph,
                        absl::Span<const ValueId> values, const runtime::Sources& sources,
                        const DataOptions& options, const std::string& extra) {
  runtime::Warnings warnings;
  LoadedArrays loaded;
  AboutModel(model_path, sources, [&] {
    loaded = runtime::ReadInputs(graph, sources, values, extra, options,
                                 runtime::SessionEvaluator(), &warnings);
  });
  Warn(warnings);
  return loaded;
}

NamedTensors ConformInputs(const Graph& graph, const LoadedArrays& loaded) {
  NamedTensors inputs = loaded.arrays;
  runtime::Warnings warnings;
  for (const Leaf& leaf : graph.leaves) {
    const auto found = inputs.find(graph.NameOf(leaf.value));
    if (found == inputs.end()) continue;
    found->second = About(loaded.paths.at(found->first),
                          [&] { return runtime::Conform(graph, leaf, found->second, &warnings); });
  }
  Warn(warnings);
  return inputs;
}

}  // namespace flatgrad::cli
