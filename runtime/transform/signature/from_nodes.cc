#include "runtime/transform/signature/from_nodes.h"

#include "runtime/transform/signature/notes.h"

namespace flatgrad {
namespace {

void ForgetFromNodes(auto&... entries) {
  const auto forget = [](auto& entry) {
    if (entry && entry->from_nodes) entry.reset();
  };
  (forget(entries), ...);
}

void KeepWhatIsStated(const Graph& graph, Ports& ports) {
  const auto is_gone = [&](const auto& named) { return graph.Find(named.first) == kNoValue; };
  std::erase_if(ports.inputs, is_gone);
  std::erase_if(ports.outputs, is_gone);
  std::erase_if(ports.reductions,
                [&](const auto& named) { return named.second.from_nodes || is_gone(named); });
  for (auto& [name, input] : ports.inputs) ForgetFromNodes(input.batch_axis, input.scales_itself);
  for (auto& [name, output] : ports.outputs) {
    ForgetFromNodes(output.kind, output.class_axis, output.class_count);
  }
}

}  // namespace

bool TakesSamples(const Leaf& leaf) {
  return leaf.kind == LeafKind::kInput && !leaf.data && leaf.shape != Shape();
}

void DescribeFromNodes(Graph& graph) {
  Ports& ports = graph.EditSignature().ports;
  KeepWhatIsStated(graph, ports);
  const Walk walk(graph);
  NoteBatchAxes(walk, ports);
  NoteOwnScaling(walk, ports);
  for (const ValueId output : graph.outputs) {
    NoteOutput(walk, output, ports.outputs[graph.NameOf(output)]);
  }
  std::vector<ValueId> sampled;
  for (const Leaf& leaf : graph.leaves) {
    if (TakesSamples(leaf)) sampled.push_back(leaf.value);
  }
  DescribeLoss(graph, graph.losses.empty() ? graph.outputs : graph.losses, sampled);
}

OutputMeaning MeaningOf(const Graph& graph, ValueId value) {
  const auto& outputs = graph.signature().ports.outputs;
  const auto found = outputs.find(graph.NameOf(value));
  OutputMeaning meaning = found == outputs.end() ? OutputMeaning() : found->second;
  NoteOutput(Walk(graph), value, meaning);
  return meaning;
}

}  // namespace flatgrad
