// The losses of libnd4j and TensorFlow, which weigh each element before they reduce.
#include <numbers>

#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

using Formula = Expr (*)(const Call& call, Expr predictions, Expr labels);

template <Formula kFormula>
Expr Weighted(const Call& call) {
  Require(call[0].shape() == call[2].shape(), "predictions ", ToString(call[0]), " and labels ",
          ToString(call[2]), " must have one shape");
  const int reduction = call.Choice("reduction", {"none", "sum", "by_weight", "by_count"});
  const Expr losses = kFormula(call, call[0], call[2]);
  const bool one_each = losses.rank() <= 1 && call[1].size() == losses.size();
  const Expr given = call[1].size() == 1 ? Reshape(call[1], {}) : call[1];
  const Expr weights =
      one_each ? Reshape(given, losses.shape()) : BroadcastTo(given, losses.shape());
  if (reduction == 0) return weights * losses;
  const Expr total = SumAll(weights * losses);
  if (reduction == 1) return total;
  const Expr divisor = SumAll(reduction == 2 ? weights : Cast(NotEqual(weights, 0), total.dtype()));
  return Where(Equal(divisor, 0), 0, total / divisor);
}

// Chain makes a term whose factor is 0 vanish, even where the logarithm is infinite.
Expr LogLoss(const Call& call, Expr p, Expr y) {
  const double epsilon = call.Float("epsilon");
  return -(Chain(y, Log(p + epsilon)) + Chain(1 - y, Log(1 - p + epsilon)));
}

Expr AbsoluteError(const Call&, Expr p, Expr y) { return Abs(p - y); }
Expr SquaredError(const Call&, Expr p, Expr y) { return Square(p - y); }
Expr Hinge(const Call&, Expr logits, Expr y) { return Relu(1 - (2 * y - 1) * logits); }

Expr Huber(const Call& call, Expr p, Expr y) {
  const double delta = call.Float("delta");
  const Expr slope = Apply("clip", {p - y}, {{"min", -delta}, {"max", delta}});
  return slope * MulAdd(slope, -0.5, p - y);
}

Expr Smoothed(const Call& call, Expr labels, int64_t classes) {
  const double smoothing = call.Float("smoothing");
  if (smoothing == 0) return labels;
  return labels * (1 - smoothing) + smoothing / static_cast<double>(classes);
}

Expr SigmoidEntropy(const Call& call, Expr logits, Expr y) {
  return Apply("sigmoid_cross_entropy", {logits, Smoothed(call, y, 2)}, {{"reduction", "none"}});
}

Expr SoftmaxEntropy(const Call& call, Expr logits, Expr y) {
  // libnd4j counts the classes along axis 1 but sums along the last, which agree only in a matrix.
  Require(call.Float("smoothing") == 0 || y.rank() == 2,
          "smoothing needs labels [samples, classes], but they are ", ToString(y));
  return -Sum(Chain(Smoothed(call, y, y.dim(-1)), LogSoftmax(logits, -1)), {-1});
}

Expr Divergence(const Call&, Expr logits, Expr y) {
  return Sum(Chain(y, Log(y) - LogSoftmax(logits, -1)), {-1});
}

Expr LogPoisson(const Call& call, Expr log_rate, Expr y) {
  const Expr loss = Exp(log_rate) - y * log_rate;
  return call.Bool("full") ? loss + y * Log(y) - y + 0.5 * Log(2 * std::numbers::pi * y) : loss;
}

Expr CosineDistance(const Call& call, Expr p, Expr y) {
  return 1 - Sum(p * y, {call.Int("axis")}, /*keep_dims=*/true);
}

// Over all ordered pairs, the squared differences add up to 2n times the squared deviations.
Expr PairwiseError(const Call&, Expr p, Expr y) {
  Require(p.rank() == 2, "predictions must be [samples, elements], but are ", ToString(p));
  const auto n = static_cast<double>(p.dim(1));
  return Sum(Square(p - y - Mean(p - y, {1}, true)), {1}, true) * (n > 1 ? 4 / (n - 1) : 0);
}

Op Loss(Op op) {
  op.kind = OpKind::kWeightedLoss;
  op.inputs = {"predictions", "weights", "labels"};
  op.outputs = {"loss"};
  op.attrs.emplace_back("reduction", "by_count");
  return op;
}

}  // namespace

void AddWeightedLossesOps(OpRegistry& registry) {
  registry.Add(Loss({
      .name = "log_loss",
      .doc = "-y log(p + epsilon) - (1 - y) log(1 - p + epsilon). Here and in the other weighted "
             "losses, weights broadcast to the losses and multiply them. The reduction is none, "
             "sum, by_weight (the sum over that of the weights) or by_count (over the number of "
             "weights that are not 0); a divisor of 0 gives 0.",
      .attrs = {{"epsilon", 0.0}},
      .expand = Weighted<LogLoss>,
      .samples = {"[2]{0.5,1} []{2} [2]{0,1} kink -> []{0.6931471805599453}",
                  R"([2,3]~0.2..0.8 [3]~1..2 [2,3]~0..1 epsilon=0.01 reduction="by_weight")"},
      .rejects = {{"[2] [] [3]", "one shape"}},
  }));
  registry.Add(Loss({
      .name = "absolute_difference_loss",
      .doc = "The weighted loss |p - y|.",
      .expand = Weighted<AbsoluteError>,
      .samples = {"[2]{1,5} [2]{0,2} [2]{2,2} kink -> []{6}",
                  "[2]{1,5} []{0} [2]{2,2} kink -> []{0}",
                  R"([2]{1,5} [2]{1,3} [2]{2,2} reduction="by_weight" -> []{2.5})"},
  }));
  registry.Add(Loss({
      .name = "mean_sqerr_loss",
      .doc = "The weighted loss (p - y)^2.",
      .expand = Weighted<SquaredError>,
      .samples = {R"([2]{1,5} []{2} [2]{2,2} reduction="none" -> [2]{2,18})"},
  }));
  registry.Add(Loss({
      .name = "mean_pairwssqerr_loss",
      .doc = "For each sample, twice the mean of ((p - y)[i] - (p - y)[j])^2 over the pairs of its "
             "elements, as a weighted loss.",
      .expand = Weighted<PairwiseError>,
      .samples =
          {R"([1,3]{1,2,4} []{1} [1,3]{0,0,0} reduction="none" -> [1,1]{9.333333333333334})"},
  }));
  registry.Add(Loss({
      .name = "hinge_loss",
      .doc = "The weighted loss relu(1 - (2y - 1) p), for labels of 0 or 1.",
      .expand = Weighted<Hinge>,
      .samples = {R"([2]{2,0.5} []{1} [2]{1,0} reduction="sum" -> []{1.5})"},
  }));
  registry.Add(Loss({
      .name = "huber_loss",
      .doc = "The weighted loss (p - y)^2 / 2 up to a difference of delta, and linear beyond.",
      .attrs = {{"delta", 1.0}},
      .expand = Weighted<Huber>,
      .samples = {R"([2]{1,5} []{1} [2]{2,2} delta=2 reduction="none" -> [2]{0.5,4})"},
  }));
  registry.Add(Loss({
      .name = "sigm_cross_entropy_loss",
      .doc = "log_loss of the sigmoid of logits, with labels moved toward 1/2 by smoothing.",
      .attrs = {{"smoothing", 0.0}},
      .expand = Weighted<SigmoidEntropy>,
      .samples = {"[1]{0} []{1} [1]{1} smoothing=0.5 -> []{0.6931471805599453} <- [1]{-0.25}"},
  }));
  registry.Add(Loss({
      .name = "softmax_cross_entropy_loss",
      .doc = "The weighted loss -sum(y log_softmax(logits)) along the last axis, with labels moved "
             "toward the uniform distribution by smoothing.",
      .attrs = {{"smoothing", 0.0}},
      .expand = Weighted<SoftmaxEntropy>,
      .samples = {"[1,2]{0,0} []{1} [1,2]{1,0} smoothing=0.5 -> []{0.6931471805599453} "
                  "<- [1,2]{-0.25,0.25}",
                  "[3,4] [3,1]~1..2 [3,4]~0..1"},
  }));
  registry.Add(Loss({
      .name = "kl_divergence_loss",
      .doc =
          "The weighted loss sum(y (log(y) - log_softmax(logits))) along the last axis, to which "
          "a y of 0 adds nothing.",
      .expand = Weighted<Divergence>,
      .samples = {"[1,2]{0,0} []{1} [1,2]{1,0} kink -> []{0.6931471805599453}",
                  "[1,2]{3,3} []{1} [1,2]{0.5,0.5} -> []{0}", "[3,4] [3]~1..2 [3,4]~0.2..1"},
  }));
  registry.Add(Loss({
      .name = "log_poisson_loss",
      .doc = "The weighted loss exp(p) - y p, plus Stirling's approximation of log(y!) if full.",
      .attrs = {{"full", false}},
      .expand = Weighted<LogPoisson>,
      .samples = {"[1]{0} []{1} [1]{1} full=true -> []{0.9189385332046727}", "[3] []{1} [3]"},
  }));
  registry.Add(Loss({
      .name = "cosine_distance_loss",
      .doc = "The weighted loss 1 - sum(p y) along the axis, for vectors of length 1.",
      .attrs = {{"axis", -1}},
      .expand = Weighted<CosineDistance>,
      .samples = {R"([1,2]{1,0} []{1} [1,2]{0.25,1} reduction="none" -> [1,1]{0.75})"},
  }));
}

}  // namespace flatgrad::ops
