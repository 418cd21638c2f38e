#include "graph/topological_order.h"

#include <algorithm>

#include "base/refusal.h"

namespace flatgrad {
namespace {

struct Visit {
  int node;
  size_t next_input;
};

[[noreturn]] void RefuseCycle(const Graph& graph, const std::vector<Visit>& path, int again) {
  constexpr int kMostNamed = 8;
  const auto first = std::ranges::find(path, again, &Visit::node);
  std::string text;
  for (auto visit = first; visit != path.end() && visit - first < kMostNamed; ++visit) {
    const Node& node = graph.nodes[visit->node];
    absl::StrAppend(&text, Describe(node), " reads ",
                    Quoted(graph.NameOf(node.inputs[visit->next_input - 1])), " from ");
  }
  if (path.end() - first > kMostNamed) text += "... from ";
  Refuse("the graph has a cycle of length ", path.end() - first, ": ", text,
         Describe(graph.nodes[again]), ". No value may depend on itself.");
}

}  // namespace

void SortTopologically(Graph& graph) {
  enum State : uint8_t { kUnseen, kOnPath, kPlaced };
  const std::vector<int> producers = graph.Producers();
  std::vector<State> states(graph.nodes.size(), kUnseen);
  std::vector<int> order;
  std::vector<Visit> path;
  const auto enter = [&](int node) {
    if (states[node] == kOnPath) RefuseCycle(graph, path, node);
    if (states[node] == kPlaced) return;
    states[node] = kOnPath;
    path.push_back({node, 0});
  };
  for (size_t root = 0; root < graph.nodes.size(); ++root) {
    enter(static_cast<int>(root));
    while (!path.empty()) {
      Visit& visit = path.back();
      const ValueIds& inputs = graph.nodes[visit.node].inputs;
      if (visit.next_input < inputs.size()) {
        const ValueId input = inputs[visit.next_input++];
        if (input != kNoValue && producers[input] >= 0) enter(producers[input]);
      } else {
        states[visit.node] = kPlaced;
        order.push_back(visit.node);
        path.pop_back();
      }
    }
  }
  std::vector<Node> sorted;
  sorted.reserve(order.size());
  for (const int node : order) sorted.push_back(std::move(graph.nodes[node]));
  graph.nodes = std::move(sorted);
}

}  // namespace flatgrad
