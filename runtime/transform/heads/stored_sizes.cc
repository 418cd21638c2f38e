#include "runtime/transform/heads/stored_sizes.h"

#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

bool ReplaceIn(Ints& list, std::optional<int> place, int64_t old, int64_t size) {
  const auto last = std::find(list.rbegin(), list.rend(), old);
  const int64_t at = place.value_or(list.rend() - last - 1);
  if (at < 0 || at >= std::ssize(list) || list[at] != old) return false;
  list[at] = size;
  return true;
}

}  // namespace

StoredSizes::StoredSizes(Graph& graph) : graph_(graph), readers_(graph.value_count()) {
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) {
      if (input != kNoValue) ++readers_[input];
    }
  }
}

Leaf* StoredSizes::Own(Node& node, size_t operand) {
  const Walk walk(graph_);
  ValueId* link = &node.inputs[operand];
  while (readers_[*link] == 1 && walk.MadeBy(*link, {OpKind::kRearrangement}) != nullptr) {
    link = graph_.nodes[walk.IndexOf(*link)].inputs.data();
  }
  Leaf* leaf = graph_.FindLeaf(walk.Skip(*link, {"identity"}));
  if (leaf == nullptr || (leaf->kind == LeafKind::kInput && !leaf->data)) return nullptr;
  if (readers_[*link] == 1) return leaf;
  Leaf copy = *leaf;
  if (copy.kind == LeafKind::kInput) copy.kind = LeafKind::kConstant;
  copy.value = graph_.AddUnique(graph_.NameOf(leaf->value) + ".head");
  --readers_[std::exchange(*link, copy.value)];
  readers_.push_back(1);
  return &graph_.leaves.emplace_back(std::move(copy));
}

bool StoredSizes::Replace(Node& node, absl::string_view attribute, size_t operand,
                          std::optional<int> place, int64_t old, int64_t size) {
  if (OperandOf(node, operand) == kNoValue) {
    Ints list = AttrOr(node, attribute, Ints{}).AsInts();
    if (!ReplaceIn(list, place, old, size)) return false;
    node.attrs.Set(attribute, list);
    return true;
  }
  const Walk walk(graph_);
  const ValueId whole = walk.Skip(node.inputs[operand], {OpKind::kCopyOrCast});
  if (walk.MadeBy(whole, {OpKind::kJoin}) == nullptr) {
    return ReplaceInLeaf(node, operand, place, old, size);
  }
  Node& join = graph_.nodes[walk.IndexOf(whole)];
  for (size_t piece = join.inputs.size(); piece-- > 0;) {
    if (ReplaceInLeaf(join, piece, std::nullopt, old, size)) return true;
  }
  return false;
}

bool StoredSizes::ReplaceInLeaf(Node& node, size_t operand, std::optional<int> place, int64_t old,
                                int64_t size) {
  if (node.inputs[operand] == kNoValue) return false;
  const Leaf* stored =
      graph_.FindLeaf(Walk(graph_).Skip(node.inputs[operand], {OpKind::kRearrangement}));
  if (stored == nullptr || !stored->data) return false;
  Ints list;
  for (int64_t i = 0; i < stored->data.size(); ++i) list.push_back(stored->data.IntAt(i));
  Leaf* leaf = ReplaceIn(list, place, old, size) ? Own(node, operand) : nullptr;
  if (leaf != nullptr) leaf->data = Tensor::FromInts(leaf->data.type(), list);
  return leaf != nullptr;
}

}  // namespace flatgrad::runtime
