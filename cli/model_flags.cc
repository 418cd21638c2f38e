#include "flatgrad/cli/model_flags.h"

#include <limits>

#include "flatgrad/api/custom_ops.h"
#include "flatgrad/api/saving.h"
#include "flatgrad/cli/console.h"
#include "flatgrad/graph/formats/model_file.h"
#include "flatgrad/graph/initializer.h"
#include "flatgrad/runtime/feed.h"
#include "flatgrad/runtime/train/attach_loss.h"
#include "flatgrad/runtime/train/new_head.h"
#include "flatgrad/runtime/value_names.h"
#include "flatgrad/runtime/vocabulary.h"
#include "flatgrad/runtime/wording.h"

namespace flatgrad::cli {
namespace {

using runtime::QuotedList;

// Arrays of another shape for the `head` belong to the layer that it replaced, and are skipped.
void LoadWeights(Graph& graph, absl::Span<const std::string> sources,
                 absl::Span<const ValueId> head) {
  Receivers receivers{"parameter"};
  receivers.required = runtime::NamesOf(graph, graph.LeavesOf(LeafKind::kParameter));
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) receivers.known.push_back(graph.NameOf(leaf.value));
  }
  receivers.wanted = receivers.known;
  for (const std::string& source : sources) {
    LoadedArrays loaded = LoadSources({source}, receivers);
    About(source, [&] {
      Require(!loaded.arrays.empty(), "none of its arrays (", QuotedList(loaded.spare, 4),
              ") is named like a parameter (", QuotedList(receivers.required, 4), ").");
      for (const ValueId value : head) {
        const auto found = loaded.arrays.find(graph.NameOf(value));
        if (found != loaded.arrays.end() && found->second.shape() != graph.FindLeaf(value)->shape) {
          loaded.arrays.erase(found);
        }
      }
      runtime::SetWeights(graph, loaded.arrays);
    });
    if (loaded.spare.empty()) continue;
    Warn({absl::StrCat(source, ": no parameter is named like ", QuotedList(loaded.spare, 4), ".")});
  }
}

}  // namespace

void ModelFlags::Declare(Flags& flags, const char* positional) {
  flags.Text(positional, "FILE", path, "A .fg file, its JSON form, ONNX or SameDiff");
  flags.Required(positional);
  flags.List("--weights", "FILE", weights, "Replace parameters by name, from .safetensors or .npz");
  flags.List("--plugin", "FILE", plugins, "A shared library of custom ops, which is trusted");
  flags.Integer("--seed", 0, std::numeric_limits<int64_t>::max(), seed,
                "Decides initializers' values and the order of samples (default: 0)");
  flags.Integer("--new-head", 1, std::numeric_limits<int32_t>::max(), classes,
                "Replace the last layer by a new one for N classes");
  flags.Text("--to", "NAME", head,
             "The value that gets a new head or a loss (default: the output)");
}

Graph ModelFlags::Load() const {
  Graph graph;
  files.ReadsAllOpenedBy([&] {
    graph = OrRefuse(LoadGraph(path));
    if (!plugins.empty()) graph.custom_ops = api::RegistryOfPlugins(plugins);
  });
  std::vector<ValueId> replaced;
  if (classes > 0) {
    replaced = About(path, [&] {
      return runtime::ReplaceHead(graph, runtime::ChooseOneOutput(graph, head), classes, Seed());
    });
  }
  if (!weights.empty()) files.ReadsAllOpenedBy([&] { LoadWeights(graph, weights, replaced); });
  if (seed >= 0) About(path, [&] { InitializeParameters(graph, Seed()); });
  return graph;
}

Graph ModelFlags::LoadInitialized() const {
  Graph graph = Load();
  About(path, [&] { InitializeParameters(graph, Seed()); });
  return graph;
}

void ModelFlags::CheckSavable(const std::string& output) const {
  api::RequireModelFormat(path, output);
  files.WritesOver(output, path);
}

void ModelFlags::Save(Graph graph, const std::string& output) const {
  if (api::NamesWeightsFile(output)) About(path, [&] { InitializeParameters(graph, Seed()); });
  api::SaveModel(graph, path, output);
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
    loaded = runtime::ReadInputs(graph, sources, values, extra, options, &warnings);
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
