#include "runtime/transform/modes/modes.h"

#include <algorithm>
#include <set>

#include "base/random.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/modes/random_key.h"
#include "runtime/transform/modes/running_statistics.h"
#include "runtime/transform/values/callees.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

constexpr absl::string_view kDropout = "dropout";
constexpr absl::string_view kBatchNorm = "batch_norm";
constexpr size_t kDropoutMode = 2;  // Its operand.

void SetMode(Node& node, absl::string_view op, bool training) {
  node.attrs.Set("training", training);
  if (op == kBatchNorm && training) node.attrs.Set("least_count", 2);  // One value has no variance.
  if (op == kDropout && node.inputs.size() > kDropoutMode) node.inputs[kDropoutMode] = kNoValue;
}

void InlineCall(Graph& graph, const Node& call, const Graph& function) {
  std::vector<ValueId> values(function.value_count(), kNoValue);
  const auto scoped = [&](const std::string& name) { return absl::StrCat(call.name, "/", name); };
  size_t operand = 0;
  for (const Leaf& leaf : function.leaves) {
    values[leaf.value] =
        leaf.kind == LeafKind::kInput
            ? OperandOf(call, operand++)
            : graph.AppendLeaf(leaf.kind, scoped(function.NameOf(leaf.value)), leaf.data);
  }
  for (Node node : function.nodes) {
    node.name = scoped(node.name);
    for (ValueId& input : node.inputs) {
      if (input != kNoValue) input = values[input];
    }
    for (ValueId& output : node.outputs) {
      if (output == kNoValue) continue;
      values[output] = graph.AddUnique(scoped(function.NameOf(output)));
      output = values[output];
    }
    if (!node.origin) node.origin = call.origin;
    graph.nodes.push_back(std::move(node));
  }
  for (size_t index = 0; index < call.outputs.size() && index < function.outputs.size(); ++index) {
    if (call.outputs[index] == kNoValue) continue;
    graph.nodes.push_back({call.name,
                           "identity",
                           {values[function.outputs[index]]},
                           {call.outputs[index]},
                           {},
                           call.origin});
  }
}

// Whether a dropout or batch norm is in training mode whatever the graph is fed.
bool NamesTraining(const Walk& walk, const Node& node) {
  if (!walk.Is(node, {kDropout}) || OperandOf(node, kDropoutMode) == kNoValue) {
    return AttrOr(node, "training", false).AsBool();
  }
  const Leaf* mode = walk.LeafOf(walk.Skip(node.inputs[kDropoutMode], {OpKind::kCopyOrCast}));
  return mode != nullptr && mode->kind != LeafKind::kInput && mode->data &&
         mode->data.size() == 1 && mode->data.IntAt(0) != 0;
}

// Calls `visit` with each dropout and batch norm, its name in Ports::switched_off, and whether it
// names training mode.
void ForEachLayerWithModes(Graph& graph,
                           absl::FunctionRef<void(Node&, const std::string&, bool)> visit) {
  const auto visit_all = [&](Graph& scope, const std::string& prefix) {
    const Walk walk(scope);
    for (Node& node : scope.nodes) {
      if (!walk.Is(node, {kDropout, kBatchNorm}) || ModalOp(graph, node) == nullptr ||
          node.outputs.empty() || node.outputs[0] == kNoValue) {
        continue;
      }
      visit(node, prefix + scope.NameOf(node.outputs[0]), NamesTraining(walk, node));
    }
  };
  visit_all(graph, "");
  for (Graph& function : graph.functions) visit_all(function, function.name + "/");
}

}  // namespace

void SwitchOffTrainingModes(Graph& graph) {
  ForEachLayerWithModes(graph, [&](Node& node, const std::string& name, bool trains) {
    if (!trains) return;
    SetMode(node, node.op, false);
    graph.EditSignature().ports.switched_off[name] = {Authority::kFile, "it named that mode"};
  });
}

void RestoreTrainingModes(Graph& graph) {
  ForEachLayerWithModes(graph, [&](Node& node, const std::string& name, bool) {
    if (graph.signature().ports.switched_off.contains(name)) SetMode(node, node.op, true);
  });
}

const ops::Op* ModalOp(const Graph& graph, const Node& node) {
  const ops::Op* op = BuiltinOf(graph, node);
  return op != nullptr && (op->name == kBatchNorm || TakesKey(graph, node)) ? op : nullptr;
}

std::set<std::string> ModalFunctions(const Graph& graph) {
  std::set<std::string> modal;
  for (size_t before = 1; before != modal.size();) {
    before = modal.size();
    for (const Graph& function : graph.functions) {
      if (std::ranges::any_of(function.nodes, [&](const Node& node) {
            return RunsAny(node, modal) || ModalOp(graph, node) != nullptr;
          })) {
        modal.insert(function.name);
      }
    }
  }
  return modal;
}

bool Trains(const Graph& graph, const Node& node, std::optional<bool> asked) {
  const bool is_imported = graph.metadata.contains(metadata::kImportedFrom);
  return asked.value_or(AttrOr(node, "training", !is_imported).AsBool());
}

void SetTrainingMode(const Graph& graph, Node& node, std::optional<bool> asked) {
  const absl::string_view op = ModalOp(graph, node)->name;
  if (op == kBatchNorm ||
      (op == kDropout && (asked || OperandOf(node, kDropoutMode) == kNoValue))) {
    SetMode(node, op, Trains(graph, node, asked));
  }
}

void InlineModalCalls(Graph& graph) {
  std::set<std::string> modal = ModalFunctions(graph);
  std::erase_if(modal, [&](const std::string& name) {
    return graph.FindFunction(absl::StrCat(name, ops::kPartnerSuffix)) != nullptr;
  });
  const auto is_call = [&](const Node& node) { return modal.contains(node.op); };
  while (std::ranges::any_of(graph.nodes, is_call)) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      if (is_call(node)) {
        InlineCall(graph, node, *graph.FindFunction(node.op));
      } else {
        graph.nodes.push_back(std::move(node));
      }
    }
  }
}

std::vector<ValueId> BatchNormStatistics(const Graph& graph) {
  Graph inlined = graph;
  const Vocabulary finite(graph);  // Refuses functions that recurse.
  InlineModalCalls(inlined);
  std::vector<ValueId> statistics = Modes(inlined, AllValues(graph), /*asked=*/true).Statistics();
  std::erase_if(statistics, [&](ValueId value) { return value >= graph.value_count(); });
  return statistics;
}

Modes::Modes(const Graph& graph, absl::Span<const ValueId> losses, std::optional<bool> asked,
             Warnings* warnings)
    : asked_(asked) {
  const bool imported = graph.metadata.contains(metadata::kImportedFrom);
  const std::vector<bool> needed = graph.Ancestors(losses);
  for (const Node& node : graph.nodes) {
    const ops::Op* op = ProducesAny(node, needed) ? ModalOp(graph, node) : nullptr;
    if (op != nullptr)
      found_.push_back(
          {std::ranges::max(node.outputs), node, op->name, Trains(graph, node, asked_)});
  }
  for (const auto& [node, is_inner, repeats, statistics] : FindNorms(graph, losses)) {
    const bool trains = Trains(graph, *node, asked_);
    // An importer has made parameters of just those that their framework trains.
    if (imported && !trains) continue;
    statistics_.insert(statistics_.end(), statistics.begin(), statistics.end());
    has_inner_norms_ |= is_inner && trains;
    if (!trains || warnings == nullptr) continue;
    if (statistics.empty()) {
      warnings->push_back(absl::StrCat(Describe(*node),
                                       " cannot track its mean and variance, since ",
                                       "they are not parameters or constants of the graph."));
    } else if (repeats) {
      warnings->push_back(absl::StrCat(
          Describe(*node),
          " trains on each iteration's own mean and variance, but keeps one pair for all of its ",
          "loop. If they drift from one iteration to the next, the trained model gives other "
          "results."));
    }
  }
}

std::vector<ValueId> Modes::BatchNorms() const {
  std::vector<ValueId> outputs;
  for (const Found& found : found_) {
    if (found.op == kBatchNorm && found.trains) outputs.push_back(found.output);
  }
  return outputs;
}

void Modes::SetInference(Graph& graph) const {
  const std::vector<int> producers = graph.Producers();
  for (const Found& found : found_) {
    if (found.op == kDropout || found.op == kBatchNorm) {
      SetMode(graph.nodes[producers[found.output]], found.op, false);
    }
  }
}

void Modes::SetTraining(Graph& graph) const {
  const std::vector<int> producers = graph.Producers();
  for (const Found& found : found_) {
    SetTrainingMode(graph, graph.nodes[producers[found.output]] = found.node, asked_);
  }
}

void Modes::SetKeys(Graph& graph, const RandomKeys& keys, ValueId graph_key,
                    absl::Span<const ValueId> sampled) const {
  const std::vector<int> producers = graph.Producers();
  if (graph_key != kNoValue) {
    for (Node& node : graph.nodes) std::ranges::replace(node.inputs, graph_key, keys.part);
  }
  const std::vector<bool> sees_samples = Descendants(graph, sampled);
  for (const Found& found : found_) {
    Node& node = graph.nodes[producers[found.output]];
    if (found.op == kBatchNorm || (KeyOf(node) != kNoValue && KeyOf(node) != keys.part)) continue;
    SetKey(node, ReadsAny(node, sees_samples) ? keys.placed : keys.step);
    // Nodes with equal seeds still draw apart.
    const uint64_t seed = RandomBits(AttrOr(node, "seed", 0).AsInt(), &found - found_.data());
    node.attrs.Set("seed", AsSeed(seed));
  }
}

}  // namespace flatgrad::runtime
