#include "ops/vocabulary/node_walk.h"

#include "ops/language/tracer.h"

namespace flatgrad::runtime {
namespace {

// Few graphs ever ask what is live, so nothing is worked out before one does.
struct NodeWalk final : ops::Tracer::Holder {
  NodeWalk(ops::Tracer& tracer, const Graph& walked, const std::vector<bool>& needed_values,
           absl::Span<const ValueId> results, std::vector<ops::Expr> leaves)
      : Holder(tracer),
        graph(walked),
        needed(needed_values),
        outputs(results),
        values(std::move(leaves)) {}

  void VisitHeld(absl::FunctionRef<void(ops::Expr)> visit) override {
    if (last_reader.empty()) FindLastReaders();
    for (; listed < present; ++listed) {
      for (const ValueId value : graph.nodes[listed].outputs) {
        if (value != kNoValue) live.push_back(value);
      }
    }
    std::erase_if(live, [&](ValueId value) {
      return last_reader[value] < present || !values[value] || values[value].IsConstant();
    });
    for (const ValueId value : live) visit(values[value]);
  }

  void FindLastReaders() {
    last_reader.assign(values.size(), -1);
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      if (!ProducesAny(graph.nodes[index], needed)) continue;
      for (const ValueId input : graph.nodes[index].inputs) {
        if (input != kNoValue) last_reader[input] = index;
      }
    }
    for (const ValueId output : outputs) last_reader[output] = static_cast<int>(graph.nodes.size());
    for (ValueId value = 0; value < std::ssize(values); ++value) live.push_back(value);
    listed = present;
  }

  const Graph& graph;
  const std::vector<bool>& needed;
  const absl::Span<const ValueId> outputs;
  std::vector<ops::Expr> values;
  int present = 0;  // The node that is being expanded.

  std::vector<int> last_reader;
  std::vector<ValueId> live;
  int listed = 0;  // The first node whose outputs have not been added to those.
};

}  // namespace

ops::Exprs ExpandNodes(const Vocabulary& vocabulary, const Graph& graph,
                       const std::vector<bool>& needed, absl::Span<const ValueId> outputs,
                       ops::Tracer& tracer, std::vector<ops::Expr> values,
                       absl::FunctionRef<void(int node)> before) {
  NodeWalk walk(tracer, graph, needed, outputs, std::move(values));
  for (; walk.present < std::ssize(graph.nodes); ++walk.present) {
    if (!ProducesAny(graph.nodes[walk.present], needed)) continue;
    before(walk.present);
    vocabulary.Expand(graph.nodes[walk.present], tracer, walk.values);
  }
  ops::Exprs results;
  for (const ValueId output : outputs) results.push_back(walk.values[output]);
  return results;
}

}  // namespace flatgrad::runtime
