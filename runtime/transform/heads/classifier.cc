#include "runtime/transform/heads/classifier.h"

#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

int64_t ArgMax(const Tensor& values, int64_t first, int64_t count, int64_t stride) {
  int64_t best = 0;
  for (int64_t index = 1; index < count; ++index) {
    if (values.DoubleAt(first + index * stride) > values.DoubleAt(first + best * stride)) {
      best = index;
    }
  }
  return best;
}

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

void Classifier::Count(const Tensor& score_values, const Tensor& label_values, int64_t samples,
                       int64_t batch, Tally& tally) const {
  if (score_values.size() == 0) return;
  const bool same_shape = label_values.shape() == score_values.shape();
  const int64_t rest = std::max<int64_t>(score_values.size() / (outer * batch), 1);
  const auto is_padding = [&](int64_t place) { return place / rest % batch >= samples; };
  if (threshold) {
    for (int64_t i = 0; same_shape && i < score_values.size(); ++i) {
      if (is_padding(i)) continue;
      tally.right += (score_values.DoubleAt(i) > *threshold) == (label_values.DoubleAt(i) > 0.5);
      ++tally.all;
    }
    return;
  }
  const int axis = score_values.rank() > 1 ? 1 : 0;
  const int64_t classes = score_values.shape()[axis];
  const int64_t inner = ElementCount(IntSpan(score_values.shape()).subspan(axis + 1));
  const int64_t predictions = score_values.size() / classes;
  if (!same_shape && (IsFloat(label_values.dtype()) || label_values.size() != predictions)) return;
  for (int64_t i = 0; i < predictions; ++i) {
    const int64_t first = i / inner * classes * inner + i % inner;
    const int64_t label =
        same_shape ? ArgMax(label_values, first, classes, inner) : label_values.IntAt(i);
    if (label == ignored || is_padding(first)) continue;
    tally.right += ArgMax(score_values, first, classes, inner) == label;
    ++tally.all;
  }
}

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
