#include "runtime/transform/values/widen.h"

namespace flatgrad::runtime {

void WidenFloats(Graph& graph) {
  for (Node& node : graph.nodes) {
    const Attr* dtype = node.attrs.Find("dtype");
    if (dtype == nullptr || dtype->type() != AttrType::kString || node.op == "bitcast") continue;
    if (IsFloat(DTypeNamed(dtype->AsString()).value_or(kBool))) node.attrs.Set("dtype", kFloat64);
  }
  for (Leaf& leaf : graph.leaves) {
    if (leaf.data && IsFloat(leaf.data.dtype())) leaf.data = leaf.data.Cast(kFloat64);
    if (leaf.dtype && IsFloat(*leaf.dtype)) leaf.dtype = kFloat64;
  }
  for (Graph& function : graph.functions) WidenFloats(function);
}

}  // namespace flatgrad::runtime
