#include "runtime/transform/adapters/float_head.h"

#include <algorithm>

#include "graph/elements.h"
#include "graph/signature.h"

namespace flatgrad::runtime {

void GiveHeadsFloats(Graph& graph, const Evaluator& evaluator,
                     absl::FunctionRef<bool(const Layer&)> wanted) {
  const auto holds_codes = [](const Leaf& leaf) {
    return leaf.data && SizeOf(leaf.data.dtype()) == 1;
  };
  if (std::ranges::none_of(graph.leaves, holds_codes)) return;
  for (const Layer& layer : FindLayers(graph, evaluator)) {
    if (!layer.is_last || layer.is_conv() || layer.weights_come_first || !layer.function.empty() ||
        !holds_codes(*graph.FindLeaf(graph.Find(layer.stored))) || !wanted(layer)) {
      continue;
    }
    Tensor weights = evaluator.Prepare(graph, {layer.node.inputs[1]})({})[0];
    if (!AttrOr(layer.node, "transpose_b", false).AsBool()) weights = Permuted(weights, {1, 0});
    const std::string name = layer.parts[0].module + ".weight";
    const ValueId value = graph.AppendLeaf(LeafKind::kParameter, name, weights);
    graph.EditSignature().tensors.by_name[graph.NameOf(value)] = {
        .role = Role::kTrains,
        .basis = {Authority::kFile, "a layer that was quantised"},
        .blocks = {{name}}};
    Node& node = graph.nodes[graph.Producers()[layer.node.outputs[0]]];
    node.inputs[0] = layer.input;
    node.inputs[1] = value;
    node.attrs.Set("transpose_b", true);
    graph.source = nullptr;
  }
}

}  // namespace flatgrad::runtime
