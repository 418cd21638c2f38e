#include "runtime/transform/modes/random_key.h"

#include "base/random.h"
#include "graph/metadata.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

size_t KeyOperand(const Node& node) { return ops::BuiltinOps().Find(node.op)->inputs.size() - 1; }

bool LacksKey(const Graph& graph, const Node& node) {
  return TakesKey(graph, node) && KeyOf(node) == kNoValue &&
         (node.op != "dropout" || OperandOf(node, 2) != kNoValue ||
          AttrOr(node, "training", false).AsBool());
}

}  // namespace

bool TakesKey(const Graph& graph, const Node& node) {
  const ops::Op* op = BuiltinOf(graph, node);
  if (op == nullptr || op->inputs.empty()) return false;
  const ops::Port& last = op->inputs.back();
  return last.role == ops::Port::kIndex && absl::string_view(last.name) == "key";
}

ValueId KeyOf(const Node& node) { return OperandOf(node, KeyOperand(node)); }

void SetKey(Node& node, ValueId key) {
  node.inputs.resize(KeyOperand(node) + 1, kNoValue);
  node.inputs.back() = key;
}

ValueId GraphKey(const Graph& graph) {
  const auto named = graph.metadata.find(metadata::kRandomKey);
  return named == graph.metadata.end() ? kNoValue : graph.Find(named->second);
}

void SeedRandomNodes(Graph& graph, uint64_t seed) {
  if (seed == 0) return;
  const int64_t bits = AsSeed(RandomKey(seed, "run"));
  const Tensor data = Tensor::FromInts({kInt64, {}}, {bits});
  ValueId key = GraphKey(graph);
  if (Leaf* leaf = graph.FindLeaf(key); leaf != nullptr && leaf->data.size() == 1 && leaf->data) {
    leaf->data = data.Cast(leaf->data.dtype()).Reshaped(leaf->data.shape());
  }
  for (Node& node : graph.nodes) {
    if (!LacksKey(graph, node)) continue;
    if (key == kNoValue) {
      key = graph.AppendLeaf(LeafKind::kConstant, "random/key", data);
      graph.metadata[metadata::kRandomKey] = graph.NameOf(key);
    }
    SetKey(node, key);
  }
  // A function cannot see the graph's key, so the seed joins its nodes' own.
  for (Graph& function : graph.functions) {
    for (Node& node : function.nodes) {
      if (!LacksKey(graph, node)) continue;
      node.attrs.Set("seed", AsSeed(RandomBits(bits, AttrOr(node, "seed", 0).AsInt())));
    }
  }
}

}  // namespace flatgrad::runtime
