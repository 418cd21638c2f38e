#include "runtime/transform/adapters/attach.h"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "base/random.h"
#include "base/refusal.h"
#include "base/wording.h"
#include "graph/adapter.h"
#include "graph/elements.h"
#include "graph/graph_builder.h"
#include "graph/initializer.h"
#include "graph/signature.h"
#include "runtime/transform/adapters/module_names.h"
#include "runtime/transform/values/stored_records.h"

namespace flatgrad::runtime {
namespace {

// The same for every rank, since the best rate then hardly depends on the rank.
constexpr double kUsualAlpha = 16;

// As in peft, a pattern may also leave out the modules around.
bool Names(const std::string& glob, const std::string& module) {
  return fnmatch(glob.c_str(), module.c_str(), 0) == 0 ||
         fnmatch(("*." + glob).c_str(), module.c_str(), 0) == 0;
}

// False for a fixed matrix, such as a Fourier transform's, or an adapter's that a file holds.
bool HasLearntWeights(const Graph& graph, const Layer& layer) {
  const Leaf& leaf = *graph.FindLeaf(graph.Find(layer.stored));
  return leaf.kind == LeafKind::kParameter || !IsFloat(*leaf.dtype);
}

// All products but the last layer. A model that has none gets its convolutions, or else that layer.
std::set<std::string> UsualModules(const Graph& graph, absl::Span<const Layer> layers) {
  std::set<std::string> choices[3];
  for (const Layer& layer : layers) {
    if (!HasLearntWeights(graph, layer)) continue;
    for (const Layer::Part& part : layer.parts)
      choices[layer.is_last ? 2 : layer.is_conv() ? 1 : 0].insert(part.module);
  }
  for (const std::set<std::string>& choice : choices) {
    if (!choice.empty()) return choice;
  }
  Refuse("the model has no layer for an adapter: no product or convolution with stored weights, ",
         "whose input and result are floats.");
}

std::set<std::string> NamedModules(absl::Span<const std::string> globs,
                                   absl::Span<const Layer> layers) {
  std::set<std::string> modules;
  for (const std::string& glob : globs) {
    std::vector<std::string> others;
    bool matches = false;
    for (const Layer& layer : layers) {
      for (const Layer::Part& part : layer.parts) {
        others.push_back(part.module);
        if (!Names(glob, part.module) && !Names(glob, layer.stored)) continue;
        modules.insert(part.module);
        matches = true;
      }
    }
    Require(matches, "--lora-layers ", Quoted(glob), " matches no layer. The model has ",
            others.empty() ? "none" : QuotedList(others, 8), ".");
  }
  return modules;
}

void RequireSameAdapter(const Graph& graph, const LoraOptions& options) {
  const Adapter& adapter = *graph.signature().tensors.adapter;
  const auto agrees = [&](const auto& named) {
    const auto& [name, module] = named;
    const Leaf* a = graph.FindLeaf(graph.Find(module.a));
    return a != nullptr && a->shape && !a->shape->empty() && a->shape->front() == options.rank &&
           options.alpha.value_or(module.alpha) == module.alpha;
  };
  const auto is_adapted = [&](const std::string& glob) {
    return std::ranges::any_of(adapter.modules,
                               [&](const auto& named) { return Names(glob, named.first); });
  };
  Require(std::ranges::all_of(adapter.modules, agrees) &&
              std::ranges::all_of(options.layers, is_adapted),
          "the model already has an adapter, of another rank, alpha or layers. Leave out --lora to "
          "go on with it, or give --merge to start a new one on top.");
}

// Of A and of B.
std::pair<TensorType, TensorType> TypesOf(const Layer& layer, const Layer::Part& part,
                                          int64_t rank) {
  TensorType a = {Promote(layer.type.dtype, kFloat32), layer.type.shape};
  a.shape[0] = rank;
  TensorType b = {a.dtype, Shape(a.shape.size(), 1)};
  b.shape[0] = part.rows;
  b.shape[1] = rank;
  return {a, b};
}

void Freeze(Graph& graph, Adapter& adapter) {
  auto& records = graph.EditSignature().tensors.by_name;
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kParameter) continue;
    const StoredTensor& record = records[graph.NameOf(leaf.value)];
    if (record.role == Role::kTrains && record.basis.authority == Authority::kUser) continue;
    SetRole(graph, leaf, Role::kFrozen, {Authority::kUser, "an adapter trains in its place"});
    adapter.frozen.push_back(graph.NameOf(leaf.value));
  }
}

// It appends its nodes, and sorts them in at the end.
class Attacher {
 public:
  Attacher(Graph& graph, const ModuleUpdates& updates) : graph_(graph), updates_(updates) {}

  void Attach(absl::Span<const Layer> layers) && {
    Freeze(graph_, adapter_);
    // Weights can take an update if all their layers have the same.
    std::map<std::string, std::set<std::string>> owners;
    for (const Layer& layer : layers) owners[layer.stored].insert(layer.parts[0].module);
    for (const Layer& layer : layers) {
      const auto has_update = [&](const Layer::Part& part) {
        return updates_.contains(part.module);
      };
      if (std::ranges::none_of(layer.parts, has_update)) continue;
      Adapter::Layer& record = adapter_.layers.emplace_back(Adapt(layer));
      if (!layer.inputs_first || layer.is_shared || owners[layer.stored].size() > 1) continue;
      record.weights = layer.stored;
      record.inputs_first = *layer.inputs_first;
    }
    for (const auto& [function, additions] : additions_)
      Insert(BodyNamed(graph_, function), additions);
    graph_.EditSignature().tensors.adapter = std::make_shared<Adapter>(std::move(adapter_));
    graph_ = OrRefuse(GraphBuilder(std::move(graph_)).Build());
  }

 private:
  // The nodes around the one that gave a layer's result, and now gives `plain`.
  struct Addition {
    ValueId plain;
    std::vector<Node> nodes;
  };
  using Additions = absl::flat_hash_map<ValueId, Addition>;  // By that result.

  ValueId Store(const std::string& name, const Tensor& data, const TensorType& type) {
    Require(data.shape() == type.shape && IsFloat(data.dtype()), Quoted(name), " is ",
            ToString(data.type()), ", but its layer needs ", ToString(type),
            ". The adapter may be for another model.");
    Require(AllFinite(data), Quoted(name), " holds a NaN or an infinity.");
    const ValueId value = graph_.AppendLeaf(LeafKind::kParameter, name, data.Cast(type.dtype));
    graph_.EditSignature().tensors.by_name[graph_.NameOf(value)] = {
        .role = Role::kTrains, .basis = {Authority::kUser, "an adapter"}};
    return value;
  }

  const Adapter::Module& ModuleOf(const Layer& layer, const Layer::Part& part) {
    const ModuleUpdate& update = updates_.at(part.module);
    const int64_t rank = update.a.rank() > 0 ? std::max<int64_t>(update.a.shape()[0], 1) : 1;
    const auto [a, b] = TypesOf(layer, part, rank);
    const auto [entry, is_new] = adapter_.modules.try_emplace(part.module);
    Require(is_new || (update.a.shape() == a.shape && update.b.shape() == b.shape),
            "layers of several shapes are named ", Quoted(part.module),
            ". Choose others with --lora-layers.");
    if (is_new) {
      entry->second.a = graph_.NameOf(Store(part.module + PeftAdapter::kA, update.a, a));
      entry->second.b = graph_.NameOf(Store(part.module + PeftAdapter::kB, update.b, b));
      entry->second.alpha = update.alpha;
    }
    return entry->second;
  }

  // The A's go one below the other, and the B's along a diagonal, so that a layer of several
  // modules still takes only two products.
  std::pair<ValueId, ValueId> JoinFactors(const Layer& layer, const std::string& name) {
    ValueIds downs;
    ValueIds ups;
    int64_t first = 0;
    for (const Layer::Part& part : layer.parts) {
      first += part.count;
      if (!updates_.contains(part.module)) continue;
      const Adapter::Module& module = ModuleOf(layer, part);
      const double scale =
          module.alpha / static_cast<double>(updates_.at(part.module).a.shape()[0]);
      const Tensor factor = Tensor::Scalar(Promote(layer.type.dtype, kFloat32), scale);
      downs.push_back(graph_.Find(module.a));
      ValueId up = graph_.Append(
          "multiply",
          {graph_.Find(module.b), graph_.AppendLeaf(LeafKind::kConstant, name + "scale", factor)},
          name + "up");
      // Where a layer has only some of a module's rows, the padding cuts the others off.
      const Ints pads = {first - part.count - part.first_row,
                         layer.type.shape[0] - first - (part.rows - part.first_row - part.count)};
      if (pads != Ints{0, 0})
        up = graph_.Append("pad", {up}, name + "up", {{"pads", pads}, {"axes", Ints{0}}});
      ups.push_back(up);
    }
    if (downs.size() == 1) return {downs[0], ups[0]};
    return {graph_.Append("concat", downs, name + "down"),
            graph_.Append("concat", ups, name + "up", {{"axis", 1}})};
  }

  // Both sides of a branch take all of its operands.
  ValueId PassInto(const std::string& function, ValueId value) {
    ValueId inside = value;
    for (Node& node : graph_.nodes) {
      const std::vector<std::string> branches = BranchesOf(node);
      if (std::ranges::count(branches, function) == 0) continue;
      node.inputs.push_back(value);
      for (const std::string& branch : branches) {
        Graph& body = BodyNamed(graph_, branch);
        body.leaves.push_back({LeafKind::kInput, body.AddUnique(graph_.NameOf(value))});
        if (branch == function) inside = body.leaves.back().value;
      }
    }
    return inside;
  }

  Adapter::Layer Adapt(const Layer& layer) {
    Graph& body = BodyNamed(graph_, layer.function);
    const std::string result = body.NameOf(layer.result);
    const std::string name = result + "/lora_";
    auto [down, up] = JoinFactors(layer, name);
    Addition& addition = additions_[layer.function][layer.result];
    addition.plain = body.AddUnique(name + "plain");
    Adapter::Layer record = {layer.function, body.NameOf(layer.input), body.NameOf(addition.plain),
                             result,         graph_.NameOf(down),      graph_.NameOf(up)};
    if (!layer.function.empty()) {
      down = PassInto(layer.function, down);
      up = PassInto(layer.function, up);
    }
    const auto apply = [&](const char* op, ValueIds operands, const char* suffix,
                           Attrs attrs = {}) {
      const ValueId value = *suffix == '\0' ? layer.result : body.AddUnique(name + suffix);
      addition.nodes.push_back({layer.node.name + "/lora",
                                op,
                                std::move(operands),
                                {value},
                                std::move(attrs),
                                layer.node.origin});
      return value;
    };
    const char* flag = layer.weights_come_first ? "transpose_b" : "transpose_a";
    const bool flips = AttrOr(layer.node, flag, false).AsBool();
    ValueId update = kNoValue;
    if (layer.is_conv()) {
      update = apply("conv", {apply("conv", {layer.input, down}, "low", layer.node.attrs), up},
                     "update");
    } else if (layer.weights_come_first) {
      update = apply("matmul", {up, apply("matmul", {down, layer.input}, "low", {{flag, flips}})},
                     "update");
    } else {
      const ValueId low =
          apply("matmul", {layer.input, down}, "low", {{flag, flips}, {"transpose_b", true}});
      update = apply("matmul", {low, up}, "update", {{"transpose_b", true}});
      if (!flips) record.product_of = layer.type.dtype;
    }
    if (IsHalf(layer.type.dtype))
      update = apply("cast", {update}, "narrow", {{"dtype", layer.type.dtype}});
    apply("add", {addition.plain, update}, "");
    return record;
  }

  // The update comes first, so that the layer adds it to each block of its result in passing.
  static void Insert(Graph& body, const Additions& additions) {
    for (Node& node : std::exchange(body.nodes, {})) {
      const auto found = node.outputs.empty() ? additions.end() : additions.find(node.outputs[0]);
      if (found == additions.end()) {
        body.nodes.push_back(std::move(node));
        continue;
      }
      const auto& [plain, nodes] = found->second;
      node.outputs[0] = plain;
      body.nodes.insert(body.nodes.end(), nodes.begin(), nodes.end());
      body.nodes.insert(body.nodes.end() - 1, std::move(node));
    }
  }

  Graph& graph_;
  const ModuleUpdates& updates_;
  Adapter adapter_;
  std::map<std::string, Additions> additions_;  // By function.
};

}  // namespace

void AttachNewAdapter(Graph& graph, const LoraOptions& options, uint64_t seed,
                      const Evaluator& evaluator) {
  if (graph.signature().tensors.adapter) return RequireSameAdapter(graph, options);
  Require(options.alpha != 0.0, "--lora-alpha must be above 0.");
  const std::vector<Layer> layers = FindLayers(graph, evaluator);
  NameBuiltTensors(graph, layers);
  const std::set<std::string> chosen =
      options.layers.empty() ? UsualModules(graph, layers) : NamedModules(options.layers, layers);
  ModuleUpdates updates;
  for (const Layer& layer : layers) {
    for (const Layer::Part& part : layer.parts) {
      if (!chosen.contains(part.module)) continue;
      const auto [a, b] = TypesOf(layer, part, options.rank);
      const Fans fans = {.in = static_cast<double>(ElementCount(IntSpan(a.shape).subspan(1)))};
      updates[part.module] = {DrawValues("uniform", a, fans, RandomKey(seed, part.module)),
                              Tensor::Zeros(b), options.alpha.value_or(kUsualAlpha)};
    }
  }
  AttachUpdates(graph, layers, updates);
}

void AttachUpdates(Graph& graph, absl::Span<const Layer> layers, const ModuleUpdates& updates) {
  Attacher(graph, updates).Attach(layers);
}

}  // namespace flatgrad::runtime
