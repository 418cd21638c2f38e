#include "runtime/transform/heads/classifier.h"

#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

// The cross-entropy that AttachLoss writes for labels that are probabilities.
std::optional<Classifier> FindSoftClassifier(const Walk& walk, ValueId loss) {
  const Node* product =
      walk.MadeBy(walk.Skip(loss, {"reduce_mean", "neg", "reduce_sum"}), {"chain"});
  if (product == nullptr) return std::nullopt;
  const Node* softmax = walk.MadeBy(OperandOf(*product, 1), {"log_softmax"});
  if (softmax == nullptr || AttrOr(*softmax, "axis", -1).AsInt() != 1) return std::nullopt;
  return Classifier{softmax->inputs[0], product->inputs[0]};
}

}  // namespace

std::optional<Classifier> FindClassifier(const Graph& graph, absl::Span<const ValueId> losses) {
  if (losses.size() != 1) return std::nullopt;
  const Walk walk(graph);
  const ValueId loss = walk.Skip(losses[0], {"identity", "reduce_mean", "reduce_sum"});
  const Node* node =
      walk.MadeBy(loss, {OpKind::kClassLoss, "sigmoid_cross_entropy", "binary_cross_entropy"});
  if (node == nullptr || OperandOf(*node, 1) == kNoValue) return FindSoftClassifier(walk, loss);
  Classifier classifier{node->inputs[0], node->inputs[1]};
  if (walk.MadeBy(loss, {"sigmoid_cross_entropy"}) != nullptr) classifier.threshold = 0;
  if (walk.MadeBy(loss, {"binary_cross_entropy"}) != nullptr) classifier.threshold = 0.5;
  if (const Attr* ignored = node->attrs.Find("ignore_index")) classifier.ignored = ignored->AsInt();
  return classifier;
}

}  // namespace flatgrad::runtime
