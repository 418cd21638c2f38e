#include "runtime/transform/adapters/peft_weights.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/refusal.h"
#include "base/spelling.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "runtime/transform/adapters/attach.h"
#include "runtime/transform/adapters/float_head.h"
#include "runtime/transform/adapters/merge.h"
#include "runtime/transform/adapters/module_names.h"
#include "runtime/transform/heads/text_classifier.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/values/stored_records.h"
#include "runtime/transform/weights/load_weights.h"
#include "runtime/transform/weights/module_weights.h"

namespace flatgrad::runtime {
namespace {

constexpr const char* kPrefix = PeftAdapter::kPrefix;
constexpr const char* kA = PeftAdapter::kA;
constexpr const char* kB = PeftAdapter::kB;
constexpr char kInner[] = ".base_layer.";  // peft moves an adapted module's own tensors there.

std::string ParentOf(const std::string& name) {
  return name.substr(0, name.rfind('.') == std::string::npos ? 0 : name.rfind('.'));
}

Tensor Plus(const Tensor& array, double offset) {
  if (offset == 0) return array;
  std::vector<double> sums = array.ToDoubles();
  for (double& sum : sums) sum += offset;
  return Tensor::FromDoubles({kFloat32, array.shape()}, sums);
}

// A model with a head has its body under one more name, such as "bert.", than one without. So the
// adapter's names may have to lose a first part, or gain one.
struct Renaming {
  std::string Apply(absl::string_view name) const {
    return absl::ConsumePrefix(&name, theirs) ? absl::StrCat(ours, name) : std::string(name);
  }

  std::string theirs;
  std::string ours;
};

Renaming RenamingFor(const ModuleUpdates& updates, const std::vector<std::string>& modules) {
  const auto first_part = [](const std::string& name) {
    return name.substr(0, name.find('.') + 1);
  };
  const auto is_known = [&](const std::string& name) {
    return std::ranges::binary_search(modules, name);
  };
  std::set<std::string> ours;
  for (const std::string& module : modules) ours.insert(first_part(module));
  std::vector<Renaming> choices = {{}, {first_part(updates.begin()->first), ""}};
  if (ours.size() <= 3) {  // The body's, and those of its heads.
    for (const std::string& part : ours) choices.push_back({"", part});
  }
  for (const Renaming& choice : choices) {
    if (std::ranges::all_of(updates,
                            [&](const auto& named) { return is_known(choice.Apply(named.first)); }))
      return choice;
  }
  const std::string& name = std::ranges::find_if(updates, [&](const auto& named) {
                              return !is_known(named.first);
                            })->first;
  Require(!is_known(name + kFoldedSuffix), "the exporter folded a batch norm into ", Quoted(name),
          ", so its update no longer fits. Merge the adapter in peft, and export the model again.");
  Refuse("it updates the module ", Quoted(name), ", but the model has no such layer.",
         DidYouMean(name, modules));
}

// Training gives a bare encoder a classifier, which its adapter then holds. One that peft has saved
// was a part of a larger model, which may pool the tokens in any way.
void GiveClassifier(Graph& graph, const NamedTensors& arrays, const Renaming& renaming,
                    const Evaluator& evaluator) {
  const auto weights = arrays.find("classifier.weight");
  if (weights == arrays.end() || weights->second.rank() != 2) return;
  const std::optional<TextOutput> output = FindTextOutput(graph, "", evaluator);
  if (!output) return;
  Require(renaming.theirs.empty(),
          "its classifier belongs to a larger model than this encoder. Export that model.");
  if (!output->is_head)
    AppendClassifier(graph, output->value, weights->second.shape()[0], evaluator);
}

// Tensors that the adapter holds whole. They go on training, and are saved with it again.
void LoadWhole(Graph& graph, const NamedTensors& arrays, absl::Span<const ValueId> new_head,
               Warnings& warnings) {
  if (arrays.empty()) return;
  const NamedTensors placed = PlaceModuleWeights(graph, arrays, new_head).values;
  const Graph before = graph;
  LoadWeights(graph, arrays, new_head, warnings);

  for (const auto& [name, data] : placed) {
    const ValueId value = graph.Find(name);
    Leaf& leaf = *graph.FindLeaf(value);
    if (leaf.data.Identical(before.FindLeaf(value)->data)) continue;
    const std::string own = NameInModule(graph.signature().tensors, name);
    for (const std::string& alias : TiedNames(graph.signature().tensors, name)) {
      Require(arrays.contains(alias) && arrays.contains(own), "it replaces only one of ",
              Quoted(alias), " and ", Quoted(own), ", which are one tensor in the model.");
    }
    if (leaf.kind == LeafKind::kParameter)
      SetRole(graph, leaf, Role::kTrains, {Authority::kUser, "saved with the adapter"});
  }
}

}  // namespace

PeftAdapter PeftAdapterOf(const Graph& graph) {
  const Adapter& adapter = *graph.signature().tensors.adapter;
  const auto& text = graph.signature().preparation.text;
  PeftAdapter result{.predicts_tokens = text && !text->next_token.empty()};
  std::set<std::string> whole;
  for (const ValueId value : graph.LeavesOf(LeafKind::kParameter))
    whole.insert(graph.NameOf(value));
  for (const ValueId value : BatchNormStatistics(graph)) whole.insert(graph.NameOf(value));
  for (const auto& [name, module] : adapter.modules) {
    for (const auto& [stored, suffix] : {std::pair(module.a, kA), {module.b, kB}}) {
      const Leaf* leaf = graph.FindLeaf(ValueOfAdapter(graph, stored));
      Require(leaf != nullptr && leaf->data && leaf->data.rank() > 1,
              "the model's signature does not fit its adapter.");
      result.arrays[absl::StrCat(kPrefix, name, suffix)] = leaf->data;
      whole.erase(stored);
    }
    result.modules[name] = {result.arrays[absl::StrCat(kPrefix, name, kA)].shape()[0],
                            module.alpha};
  }
  if (whole.empty()) return result;
  const NamedTensors arrays = ModuleWeightsOf(graph, &whole);
  const std::vector<std::string> known = WeightNames(graph);
  for (const auto& [name, array] : arrays) {
    const std::string module = ParentOf(name);
    const bool is_adapted = adapter.modules.contains(module);
    result
        .arrays[kPrefix + (is_adapted ? module + kInner + name.substr(module.size() + 1) : name)] =
        Plus(array, -BuiltOffsetOf(graph, name));
    // peft wants all tensors of a module that is listed, and loads the others' all the same.
    const auto is_missing = [&](const std::string& other) {
      return absl::StartsWith(other, module + ".") && !arrays.contains(other);
    };
    if (!is_adapted && name == module + ".weight" && std::ranges::none_of(known, is_missing))
      result.whole_modules.push_back(module);
  }
  return result;
}

void LoadPeftAdapter(Graph& graph, const PeftAdapter& given, absl::Span<const ValueId> new_head,
                     const Evaluator& evaluator, Warnings& warnings) {
  ModuleUpdates updates;
  NamedTensors others;
  for (const auto& [key, array] : given.arrays) {
    absl::string_view name = absl::StripPrefix(key, kPrefix);
    if (absl::ConsumeSuffix(&name, kA)) {
      updates[std::string(name)].a = array;
    } else if (absl::ConsumeSuffix(&name, kB)) {
      updates[std::string(name)].b = array;
    } else {
      Require(!absl::StrContains(name, ".lora_"), "it holds ", Quoted(key), ", which is not ",
              "supported. Only the lora_A and lora_B of products and convolutions are.");
      others[std::string(name)] = array;
    }
  }
  Require(!updates.empty(), "it holds no lora_A and lora_B.");
  if (graph.signature().tensors.adapter) RemoveAdapter(graph);
  GiveHeadsFloats(graph, evaluator, [&](const Layer& layer) {
    return others.contains(layer.parts[0].module + ".weight") && !layer.is_shared;
  });
  const std::vector<Layer> layers = FindLayers(graph, evaluator);
  NameBuiltTensors(graph, layers);
  std::vector<std::string> modules;
  for (const Layer& layer : layers) {
    for (const Layer::Part& part : layer.parts) modules.push_back(part.module);
  }
  std::ranges::sort(modules);
  const Renaming renaming = RenamingFor(updates, modules);

  ModuleUpdates renamed;
  for (auto& [name, update] : updates) {
    Require(update.a && update.b, "it has only one of lora_A and lora_B for ", Quoted(name), ".");
    update.alpha = given.modules.at(name).alpha;
    renamed[renaming.Apply(name)] = update;
  }
  GiveClassifier(graph, others, renaming, evaluator);
  const std::vector<std::string> known = WeightNames(graph);
  NamedTensors whole;
  for (const auto& [name, array] : others) {
    const std::string plain = absl::StrReplaceAll(name, {{kInner, "."}});
    const bool is_known = std::ranges::binary_search(known, renaming.Apply(plain));
    // peft saves the last layer's own weights along with its update, in case it was resized.
    if (!is_known && absl::EndsWith(name, absl::StrCat(kInner, "weight"))) continue;
    whole[is_known ? renaming.Apply(plain) : plain] = Plus(array, BuiltOffsetOf(graph, plain));
  }
  LoadWhole(graph, whole, new_head, warnings);
  AttachUpdates(graph, layers, renamed);
}

}  // namespace flatgrad::runtime
