#include "runtime/transform/signature/node_reader.h"

namespace flatgrad {
namespace {

// Of the ops that this folder looks for.
absl::string_view WithoutSynonyms(absl::string_view op) {
  constexpr std::pair<absl::string_view, absl::string_view> kSynonyms[] = {
      {"Cast", "cast"},       {"Sub", "subtract"},      {"div", "divide"},
      {"linear", "identity"}, {"mmul", "matmul"},       {"mul", "multiply"},
      {"sub", "subtract"},    {"permute", "transpose"}, {"unsqueeze", "expand_dims"}};
  for (const auto& [synonym, name] : kSynonyms) {
    if (op == synonym) return name;
  }
  return op;
}

}  // namespace

NodeReader::NodeReader(const Graph& graph)
    : NodeWalk(graph, WithoutSynonyms), graph_(graph), leaves_(graph.value_count()) {
  for (const Leaf& leaf : graph.leaves) leaves_[leaf.value] = &leaf;
}

const Leaf* NodeReader::StoredBehind(ValueId value) const {
  for (int step = 0; step < kMostSteps; ++step) {
    const Node* node = MadeBy(value, {"identity", "cast", "reshape", "expand_dims", "squeeze"});
    if (node == nullptr) break;
    value = node->inputs[0];
  }
  const Leaf* leaf = LeafOf(value);
  return leaf != nullptr && (leaf->kind != LeafKind::kInput || leaf->data) ? leaf : nullptr;
}

std::optional<Ints> NodeReader::ListOf(const Node& node, absl::string_view name,
                                       size_t operand) const {
  if (OperandOf(node, operand) == kNoValue) return TypedAttr(node, name, Ints{}).AsInts();
  const Leaf* leaf = StoredBehind(node.inputs[operand]);
  if (leaf == nullptr || !leaf->data || leaf->data.size() > kMaxRank) return std::nullopt;
  Ints list;
  for (int64_t i = 0; i < leaf->data.size(); ++i) list.push_back(leaf->data.IntAt(i));
  return list;
}

Attr TypedAttr(const Node& node, absl::string_view name, const Attr& fallback) {
  const Attr* given = node.attrs.Find(name);
  return given != nullptr && given->ConvertsTo(fallback.type()) ? *given : fallback;
}

bool TakesSamples(const Leaf& leaf) {
  return leaf.kind == LeafKind::kInput && !leaf.data && leaf.shape != Shape();
}

}  // namespace flatgrad
