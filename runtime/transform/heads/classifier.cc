#include "runtime/transform/heads/classifier.h"

#include "graph/signature.h"
#include "runtime/transform/values/next_tokens.h"

namespace flatgrad::runtime {
namespace {

// What a loss is a mean or a sum of, perhaps times a weight of its own.
ValueId CoreOf(const Walk& walk, ValueId loss) {
  const Node* product = walk.MadeBy(walk.Skip(loss, {"identity"}), {"multiply"});
  const Leaf* factor = product != nullptr ? walk.StoredBehind(OperandOf(*product, 1)) : nullptr;
  if (factor != nullptr && factor->kind == LeafKind::kConstant && factor->data.size() == 1 &&
      factor->data.DoubleAt(0) >= 0) {
    loss = product->inputs[0];
  }
  return walk.Skip(loss, {"identity", "reduce_mean", "reduce_sum"});
}

bool ReadsAttachedLabels(const Graph& graph, ValueId value) {
  const std::vector<bool> needed = graph.Ancestors({value});
  return std::ranges::any_of(graph.signature().ports.inputs, [&](const auto& named) {
    const ValueId input = graph.Find(named.first);
    return named.second.labels_of && input != kNoValue && needed[input];
  });
}

// Before they were smoothed, and weighted by class.
ValueId PlainLabels(const Walk& walk, ValueId labels) {
  return ReadsAttachedLabels(walk.graph(), labels) ? walk.Skip(labels, {"multiply", "add"})
                                                   : labels;
}

// The operands of a weighted loss among `ops` that was attached, and so is laid out in rows.
std::optional<Regression> FindWeighted(const Walk& walk, ValueId core, Walk::Ops ops) {
  const Node* node = walk.MadeBy(core, ops);
  if (node == nullptr || OperandOf(*node, 2) == kNoValue ||
      !ReadsAttachedLabels(walk.graph(), node->inputs[2])) {
    return std::nullopt;
  }
  const ValueId weights = node->inputs[1];
  return Regression{node->inputs[0], node->inputs[2],
                    walk.LeafOf(weights) != nullptr ? kNoValue : weights};
}

// The cross-entropy that AttachLoss writes for labels that are probabilities.
std::optional<Classifier> FindSoftClassifier(const Walk& walk, ValueId loss) {
  const Node* product =
      walk.MadeBy(walk.Skip(loss, {"reduce_mean", "neg", "reduce_sum"}), {"chain"});
  if (product == nullptr) return std::nullopt;
  const Node* softmax = walk.MadeBy(OperandOf(*product, 1), {"log_softmax"});
  if (softmax == nullptr || AttrOr(*softmax, "axis", -1).AsInt() != 1) return std::nullopt;
  return Classifier{softmax->inputs[0], PlainLabels(walk, product->inputs[0])};
}

}  // namespace

std::optional<Regression> FindRegression(const Graph& graph, ValueId loss) {
  const Walk walk(graph);
  const ValueId core = CoreOf(walk, loss);
  const Node* node = walk.MadeBy(core, {"mean_squared_error"});
  if (node != nullptr && OperandOf(*node, 1) != kNoValue)
    return Regression{node->inputs[0], node->inputs[1]};
  return FindWeighted(walk, core, {"mean_sqerr_loss", "absolute_difference_loss", "huber_loss"});
}

const Node* FindNextTokenLoss(const Graph& graph, ValueId loss) {
  const Walk walk(graph);
  const Node* node = walk.MadeBy(CoreOf(walk, loss), {OpKind::kClassLoss});
  return node != nullptr && AreNextTokens(walk, OperandOf(*node, 1)) ? node : nullptr;
}

bool GivesPerplexity(const Graph& graph, ValueId loss) {
  const Node* node = FindNextTokenLoss(graph, loss);
  return node != nullptr && node->outputs[0] == loss && node->inputs.size() == 2 &&
         AttrOr(*node, "reduction", "mean") == "mean" &&
         node->attrs.Find("label_smoothing") == nullptr;
}

std::optional<Classifier> FindClassifier(const Graph& graph, absl::Span<const ValueId> losses) {
  if (losses.size() != 1 || FindNextTokenLoss(graph, losses[0]) != nullptr) return std::nullopt;
  const Walk walk(graph);
  const ValueId loss = CoreOf(walk, losses[0]);
  std::optional<double> threshold;
  if (walk.MadeBy(loss, {"sigmoid_cross_entropy", "sigm_cross_entropy_loss"})) threshold = 0;
  if (walk.MadeBy(loss, {"binary_cross_entropy", "log_loss"})) threshold = 0.5;
  if (const std::optional<Regression> x =
          FindWeighted(walk, loss,
                       {"softmax_cross_entropy_loss", "kl_divergence_loss",
                        "sigm_cross_entropy_loss", "log_loss"})) {
    return Classifier{x->predictions, PlainLabels(walk, x->targets), threshold, {}, x->weights};
  }
  const Node* node =
      walk.MadeBy(loss, {OpKind::kClassLoss, "sigmoid_cross_entropy", "binary_cross_entropy"});
  if (node == nullptr || OperandOf(*node, 1) == kNoValue) return FindSoftClassifier(walk, loss);
  Classifier classifier{node->inputs[0], node->inputs[1], threshold};
  classifier.weights = OperandOf(*node, 3);
  if (const Attr* ignored = node->attrs.Find("ignore_index")) classifier.ignored = ignored->AsInt();
  return classifier;
}

}  // namespace flatgrad::runtime
