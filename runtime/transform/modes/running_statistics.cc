#include "runtime/transform/modes/running_statistics.h"

#include <map>

#include "runtime/transform/values/callees.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

constexpr size_t kMean = 3;  // Its operand. The variance is the next.

// By a function's values, the stored leaves of the whole graph that they are.
using Stored = std::map<ValueId, ValueId>;
// By those leaves, the values that hold their latest state.
using Latest = std::map<ValueId, ValueId>;

Stored StoredIn(const Graph& graph) {
  Stored stored;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) stored[leaf.value] = leaf.value;
  }
  return stored;
}

Stored StoredIn(const Graph& function, const Node& caller, size_t passed_on, const Stored& outer) {
  const std::vector<ValueId> inputs = function.LeavesOf(LeafKind::kInput);
  Stored stored;
  for (size_t back = 1; back <= std::min(passed_on, inputs.size()); ++back) {
    const auto found = outer.find(caller.inputs[caller.inputs.size() - back]);
    if (found != outer.end()) stored[inputs[inputs.size() - back]] = found->second;
  }
  return stored;
}

// Adds the node if it is a batch norm, and else those that it runs.
void AddNorms(const Graph& graph, const Node& node, const Stored& stored, bool is_inner,
              bool repeats, std::vector<BatchNormUse>& norms) {
  const Callees callees = Callees::Of(graph, node);
  if (callees.has_partner) return;
  for (const Callees::Each& each : callees.functions) {
    const Graph& function = *graph.FindFunction(each.name);
    const Stored inner = StoredIn(function, node, callees.passed_on, stored);
    for (const Node& own : function.nodes)
      AddNorms(graph, own, inner, /*is_inner=*/true, repeats || callees.is_loop, norms);
  }
  const ops::Op* op = BuiltinOf(graph, node);
  if (op == nullptr || op->name != "batch_norm") return;
  const auto mean = stored.find(OperandOf(node, kMean));
  const auto variance = stored.find(OperandOf(node, kMean + 1));
  norms.push_back({&node, is_inner, repeats});
  if (mean != stored.end() && variance != stored.end()) {
    norms.back().statistics = {mean->second, variance->second};
  }
}

class Tracker {
 public:
  explicit Tracker(Graph& graph) : graph_(graph) {}

  // Appends `node` to `scope`.
  void Append(Graph& scope, Node node, const Stored& stored, Latest& latest) {
    std::vector<BatchNormUse> norms;
    AddNorms(graph_, node, stored, /*is_inner=*/false, /*repeats=*/false, norms);
    std::vector<ValueId> leaves;
    for (const BatchNormUse& norm : norms) {
      if (!AttrOr(*norm.node, "training", false).AsBool()) continue;
      for (const ValueId leaf : norm.statistics) {
        if (!norm.is_inner || std::ranges::count(leaves, leaf) == 0) leaves.push_back(leaf);
      }
    }
    if (leaves.empty()) return scope.nodes.push_back(std::move(node));
    for (const ValueId leaf : leaves) latest.try_emplace(leaf, leaf);
    if (norms[0].is_inner) return AppendCaller(scope, std::move(node), leaves, stored, latest);
    if (node.attrs.Find("unbiased") == nullptr) node.attrs.Set("unbiased", true);
    node.outputs.resize(3, kNoValue);
    for (size_t index = 0; index < 2; ++index) {
      node.inputs[kMean + index] = latest[leaves[index]];
      if (node.outputs[1 + index] == kNoValue) node.outputs[1 + index] = scope.AddUnique("tracked");
    }
    scope.nodes.push_back(node);
    for (size_t index = 0; index < 2; ++index) {
      latest[leaves[index]] =
          scope.Append("cast_like", {node.outputs[1 + index], node.inputs[kMean + index]},
                       graph_.NameOf(leaves[index]) + ".next");
    }
  }

 private:
  // The leaves' states become the first values that the node passes in and gets back.
  void AppendCaller(Graph& scope, Node node, const std::vector<ValueId>& leaves,
                    const Stored& stored, Latest& latest) {
    const Callees callees = Callees::Of(graph_, node);
    for (const Callees::Each& each : callees.functions) {
      Graph function = *graph_.FindFunction(each.name);
      const Stored inner = StoredIn(function, node, callees.passed_on, stored);
      Latest own = TakeIn(function, leaves, callees.has_counter);
      for (Node& step : std::exchange(function.nodes, {})) {
        Append(function, std::move(step), inner, own);
      }
      for (size_t index = 0; each.attr != "cond" && index < leaves.size(); ++index) {
        function.outputs.insert(function.outputs.begin() + index, own[leaves[index]]);
      }
      absl::StrAppend(&function.name, "/tracking", graph_.functions.size());
      while (graph_.FindFunction(function.name) != nullptr) function.name += '_';
      each.Replace(node, function.name);
      graph_.functions.push_back(std::move(function));
    }
    for (size_t index = 0; index < leaves.size(); ++index) {
      const ValueId next = scope.AddUnique(graph_.NameOf(leaves[index]) + ".next");
      node.inputs.insert(node.inputs.begin() + callees.first_operand + index,
                         std::exchange(latest[leaves[index]], next));
      node.outputs.insert(node.outputs.begin() + index, next);
    }
    scope.nodes.push_back(std::move(node));
  }

  static Latest TakeIn(Graph& function, const std::vector<ValueId>& leaves, bool has_counter) {
    auto place = function.leaves.begin();
    if (has_counter) place = std::ranges::find(function.leaves, LeafKind::kInput, &Leaf::kind) + 1;
    Latest latest;
    for (const ValueId leaf : leaves) {
      latest[leaf] = function.AddUnique("statistic");
      place = function.leaves.insert(place, {.value = latest[leaf]}) + 1;
    }
    return latest;
  }

  Graph& graph_;
};

}  // namespace

std::vector<BatchNormUse> FindNorms(const Graph& graph, absl::Span<const ValueId> losses) {
  const std::vector<bool> needed = graph.Ancestors(losses);
  const Stored stored = StoredIn(graph);
  std::vector<BatchNormUse> norms;
  for (const Node& node : graph.nodes) {
    if (ProducesAny(node, needed))
      AddNorms(graph, node, stored, /*is_inner=*/false, /*repeats=*/false, norms);
  }
  return norms;
}

std::vector<Update> TrackStatistics(Graph& graph, absl::Span<const ValueId> losses) {
  const std::vector<bool> needed = graph.Ancestors(losses);
  const Stored stored = StoredIn(graph);
  Tracker tracker(graph);
  Latest latest;
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (ProducesAny(node, needed)) {
      tracker.Append(graph, std::move(node), stored, latest);
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  std::vector<Update> updates;
  updates.reserve(latest.size());
  for (const auto& [variable, next] : latest) updates.push_back({variable, next});
  return updates;
}

}  // namespace flatgrad::runtime
