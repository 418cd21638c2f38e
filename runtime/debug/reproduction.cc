#include <cmath>

#include "runtime/debug/checks.h"

namespace flatgrad::debug {
namespace {

// What a later fault has spoiled must not show as a fault of this node.
Tensor Healed(const Tensor& upstream) {
  Numbers numbers = upstream.ToDoubles();
  for (double& number : numbers) number = std::isfinite(number) ? number : 1;
  return Tensor::FromDoubles(upstream.type(), numbers);
}

}  // namespace

std::shared_ptr<const Graph> Reproduce(const Trace& trace, const Step& step) {
  const Node& original = *step.use.node;
  const bool is_partner = !step.use.gradients.empty();
  const size_t operand_count = is_partner ? step.use.gradients.size() : step.inputs.size();
  auto graph = std::make_shared<Graph>();
  graph->custom_ops = trace.problem->graph->custom_ops;
  for (const Graph* function : trace.runner->Callees(original))
    graph->functions.push_back(*function);

  Node node{trace.NodeOf(step).name,  original.op, {}, {}, original.attrs,
            trace.OriginOf(step.site)};
  for (size_t index = 0; index < operand_count; ++index) {
    const ValueId input = step.inputs[index];
    node.inputs.push_back(kNoValue);
    if (input == kNoValue) continue;
    const bool varies = is_partner ? step.use.gradients[index] : trace.values[input].varies;
    const std::string name = trace.NameOf(input);
    const Value& value = trace.values[input];  // The graph outlives the trace.
    node.inputs.back() = graph->AppendLeaf(
        varies ? LeafKind::kParameter : LeafKind::kConstant, name.empty() ? "x" : name,
        value.is_dropped ? value.tensor.Resident() : value.tensor);
  }
  for (const ValueId output : original.outputs) {
    node.outputs.push_back(output == kNoValue ? kNoValue : graph->AddUnique("result"));
    if (output != kNoValue) graph->outputs.push_back(node.outputs.back());
  }
  graph->nodes.push_back(node);

  // The gradient of sum(upstream * result) for the result is that upstream.
  for (size_t index = operand_count; index < step.inputs.size(); ++index) {
    const Tensor upstream = trace.TensorsOf({step.inputs[index]})[0];
    if (!HoldsFloats(upstream)) continue;
    const ValueId weights = graph->AppendLeaf(LeafKind::kConstant, "upstream", Healed(upstream));
    graph->losses.push_back(
        graph->Append("chain", {weights, node.outputs[index - operand_count]}, "loss"));
  }
  return graph;
}

}  // namespace flatgrad::debug
