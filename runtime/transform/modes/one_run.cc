#include "runtime/transform/modes/one_run.h"

#include "base/random.h"
#include "runtime/transform/modes/random_key.h"

namespace flatgrad::runtime {

Tensor KeyOfRun(uint64_t seed, uint64_t run) {
  return Tensor::FromInts({kInt64, {}}, {AsSeed(RandomBits(RandomKey(seed, "call"), run))});
}

std::optional<RandomKeys> SetModeOfRun(Graph& graph, absl::Span<const ValueId> ends, bool trains,
                                       Tensor key, Warnings* warnings) {
  InlineModalCalls(graph);
  const Modes modes(graph, ends, trains);
  if (!trains) {
    SwitchOffTrainingModes(graph);
    modes.SetInference(graph);
    return std::nullopt;
  }
  std::vector<Node> nodes = std::exchange(graph.nodes, {});  // The keys come before them.
  const ValueId step = graph.AppendLeaf(LeafKind::kConstant, "random/run", std::move(key));
  const RandomKeys keys = {step, graph.Append("identity", {step}, "random/placed"),
                           graph.Append("identity", {step}, "random/part")};
  std::ranges::move(nodes, std::back_inserter(graph.nodes));
  modes.SetTraining(graph);
  modes.SetKeys(graph, keys, GraphKey(graph), graph.LeavesOf(LeafKind::kInput));
  SetTrainingInBodies(graph, ends, keys.part, /*asked=*/true, warnings);
  return keys;
}

}  // namespace flatgrad::runtime
