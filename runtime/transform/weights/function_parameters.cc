#include "runtime/transform/weights/function_parameters.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "base/refusal.h"
#include "graph/graph_builder.h"
#include "graph/signature.h"
#include "ops/vocabulary/control_ops.h"
#include "runtime/transform/values/callees.h"

namespace flatgrad::runtime {
namespace {

using Names = std::vector<std::string>;

// The functions that need any of `handed`: those that have one, their callers, and the other bodies
// of a branch or loop that runs one of them. Some may be yet to be added.
std::set<std::string> Takers(const Graph& graph, const Names& handed) {
  std::set<std::string> takers;
  for (const Graph& function : graph.functions) {
    const auto has = [&](const std::string& name) { return function.Find(name) != kNoValue; };
    if (std::ranges::any_of(handed, has)) takers.insert(function.name);
  }
  const auto spread = [&](const Graph& caller) {
    for (const Node& node : caller.nodes) {
      if (!RunsAny(node, takers)) continue;
      std::ranges::copy(BodiesOf(node.op, node.attrs), std::inserter(takers, takers.end()));
      if (&caller != &graph) takers.insert(caller.name);
    }
  };
  for (size_t known = 0; known < takers.size();) {
    known = takers.size();
    spread(graph);
    std::ranges::for_each(graph.functions, spread);
  }
  return takers;
}

// All takers end their inputs with all of `handed`, in its order, and so do the nodes that run
// them.
void PassOn(Graph& caller, const std::set<std::string>& takers, const Names& handed) {
  for (Node& node : caller.nodes) {
    if (!RunsAny(node, takers)) continue;
    const size_t before = node.inputs.size();
    for (const std::string& name : handed) {
      if (std::ranges::count(node.inputs, caller.Find(name)) == 0)
        node.inputs.push_back(caller.Find(name));
    }
    if (node.op == "if" || BodiesOf(node.op, node.attrs).empty()) continue;
    node.attrs.Set("captured", AttrOr(node, "captured", 0).AsInt() + std::ssize(node.inputs) -
                                   static_cast<int64_t>(before));
  }
}

}  // namespace

void AddFunction(Graph& graph, const std::string& name, Graph body, Names& handed) {
  body.name = name;
  body.custom_ops = nullptr;
  body.source = nullptr;
  body.metadata.clear();
  body.EditSignature() = {};
  std::vector<Leaf> kept;
  for (Leaf& leaf : body.leaves) {
    // A partner's own weights have no gradient.
    if (leaf.kind == LeafKind::kParameter && absl::EndsWith(name, "_bp"))
      leaf.kind = LeafKind::kConstant;
    if (leaf.kind != LeafKind::kParameter) {
      kept.push_back(std::move(leaf));
      continue;
    }
    std::string wanted = absl::StrCat(name, "/", body.NameOf(leaf.value));
    while (body.Find(wanted) != kNoValue || graph.Find(wanted) != kNoValue) wanted += '_';
    graph.AppendLeaf(LeafKind::kParameter, wanted, leaf.data);
    body.Rename(leaf.value, handed.emplace_back(std::move(wanted)));
  }
  body.leaves = std::move(kept);
  std::ranges::move(std::exchange(body.functions, {}), std::back_inserter(graph.functions));
  graph.functions.push_back(std::move(body));

  const std::set<std::string> takers = Takers(graph, handed);
  for (Graph& function : graph.functions) {
    if (!takers.contains(function.name)) continue;
    Require(graph.FindFunction(function.name + "_bp") == nullptr, "function ",
            Quoted(function.name),
            " needs parameters, but its own partner gives no gradients for them. Make them its "
            "inputs, or constants.");
    for (const std::string& parameter : handed) {
      const ValueId value = function.Intern(parameter);
      if (function.FindLeaf(value) == nullptr) function.leaves.push_back({LeafKind::kInput, value});
    }
    PassOn(function, takers, handed);
  }
  PassOn(graph, takers, handed);

  GraphBuilder checker;
  for (Graph& function : graph.functions) checker.AddFunction(std::move(function));
  graph.functions = OrRefuse(std::move(checker).Build()).functions;
}

}  // namespace flatgrad::runtime
