#include "runtime/transform/heads/loss_nodes.h"

#include "base/refusal.h"

namespace flatgrad::runtime {
namespace {

// Keeps the logarithm of a probability of 0, and its slope, within float32.
constexpr double kLeastProbability = 1e-30;

}  // namespace

ValueId LossNodes::Number(double number) {
  return graph_.AppendLeaf(LeafKind::kConstant, "loss/number", Tensor::Scalar(dtype_, number));
}

ValueId LossNodes::Apply(const char* op, ValueIds operands, Attrs attrs) {
  return graph_.Append(op, std::move(operands), absl::StrCat("loss/", op), std::move(attrs));
}

ValueId LossNodes::ClassWeights(int64_t classes) {
  const std::vector<double>& weights = options_.class_weights;
  if (weights.empty()) return kNoValue;
  Require(std::ssize(weights) == classes, "--class-weights has ", weights.size(),
          " numbers, but there are ", classes, " classes.");
  return graph_.AppendLeaf(LeafKind::kConstant, "loss/class_weights",
                           Tensor::FromDoubles({dtype_, {classes}}, weights));
}

ValueId LossNodes::Smoothed(ValueId labels, int64_t classes) {
  const double share = options_.label_smoothing;
  if (share == 0) return labels;
  return Apply("add", {Apply("multiply", {labels, Number(1 - share)}),
                       Number(share / static_cast<double>(classes))});
}

ValueId LossNodes::Weighted(const char* op, const LossOperands& x, Attrs attrs) {
  attrs.Set("reduction", "by_weight");
  return Finish(op, {x.predictions, x.weights == kNoValue ? Number(1) : x.weights, x.labels},
                std::move(attrs));
}

ValueId LossNodes::Finish(const char* op, ValueIds operands, Attrs attrs) {
  const std::string name = options_.name.empty() ? "loss" : options_.name;
  const bool is_scaled = options_.weight != 1;
  const ValueId mean =
      graph_.Append(op, std::move(operands), is_scaled ? name + "/mean" : name, std::move(attrs));
  return is_scaled ? graph_.Append("multiply", {mean, Number(options_.weight)}, name) : mean;
}

ValueId LossNodes::OfClassNumbers(LossOperands x, int64_t classes, std::optional<int64_t> ignored) {
  ValueIds operands = {x.predictions, x.labels, ClassWeights(classes), x.weights};
  while (operands.back() == kNoValue) operands.pop_back();
  Attrs attrs;
  if (ignored) attrs.Set("ignore_index", *ignored);
  if (options_.label_smoothing > 0) attrs.Set("label_smoothing", options_.label_smoothing);
  return Finish("softmax_cross_entropy", std::move(operands), std::move(attrs));
}

ValueId LossNodes::OfDistributions(LossOperands x, int64_t classes) {
  Require(!options_.ignore_index, "--ignore-index is for class numbers, but the labels hold a ",
          "probability for each class. Leave samples out with --sample-weights.");
  x.labels = Smoothed(x.labels, classes);
  const ValueId weights = ClassWeights(classes);
  if (weights != kNoValue) x.labels = Apply("multiply", {x.labels, weights});
  if (kind_ == kDivergence) return Weighted("kl_divergence_loss", x);
  if (x.weights != kNoValue) return Weighted("softmax_cross_entropy_loss", x);
  // As a product, but a class of probability 0 adds nothing even if its score is -inf.
  const ValueId terms =
      Apply("chain", {x.labels, Apply("log_softmax", {x.predictions}, {{"axis", 1}})});
  return Finish("reduce_mean", {Apply("neg", {Apply("reduce_sum", {terms}, {{"axes", Ints{1}}})})});
}

ValueId LossNodes::OfDirections(LossOperands x) {
  x.predictions = Apply("lp_normalize", {x.predictions});
  x.labels = Apply("lp_normalize", {x.labels});
  if (x.weights != kNoValue) x.weights = Apply("expand_dims", {x.weights}, {{"axes", Ints{1}}});
  return Weighted("cosine_distance_loss", x);
}

ValueId LossNodes::OfElements(LossOperands x, bool are_probabilities) {
  const auto weigh = [&](ValueId factor) {
    x.weights = x.weights == kNoValue ? factor : Apply("multiply", {x.weights, factor});
  };
  if (options_.ignore_index) {
    const ValueId ignored = Number(static_cast<double>(*options_.ignore_index));
    weigh(Apply("cast", {Apply("not_equals", {x.labels, ignored})}, {{"dtype", dtype_}}));
  }
  if (x.weights != kNoValue) {  // A label that counts for nothing may be anything, even NaN.
    const ValueId counts = Apply("not_equals", {x.weights, Number(0)});
    x.labels = Apply("where", {counts, x.labels, Number(0)});
  }
  if (kind_ == kAbsoluteError) return Weighted("absolute_difference_loss", x);
  if (kind_ == kHuber) return Weighted("huber_loss", x, {{"delta", options_.delta.value_or(1)}});
  if (kind_ == kSquaredError) {
    return x.weights == kNoValue ? Finish("mean_squared_error", {x.predictions, x.labels})
                                 : Weighted("mean_sqerr_loss", x);
  }
  if (const std::vector<double>& two = options_.class_weights; !two.empty()) {
    Require(two.size() == 2, "--class-weights has ", two.size(), " numbers, but ", kind_,
            " takes two: for labels of 0, and of 1.");
    weigh(Apply("add", {Apply("multiply", {x.labels, Number(two[1] - two[0])}), Number(two[0])}));
  }
  x.labels = Smoothed(x.labels, 2);
  if (x.weights == kNoValue) {
    return Finish(are_probabilities ? "binary_cross_entropy" : "sigmoid_cross_entropy",
                  {x.predictions, x.labels});
  }
  return are_probabilities ? Weighted("log_loss", x, {{"epsilon", kLeastProbability}})
                           : Weighted("sigm_cross_entropy_loss", x);
}

}  // namespace flatgrad::runtime
