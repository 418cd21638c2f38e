// Loss functions. Each works out one loss for each sample, and reduces them as `reduction` says.
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/checks.h"
#include "ops/primitives/softmax.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

enum class Reduction : uint8_t { kMean, kSum, kNone };

Reduction ReductionOf(const Call& call) {
  return static_cast<Reduction>(call.Choice("reduction", {"mean", "sum", "none"}));
}

// The mean is over `total_weight`, or else over the count.
Expr Reduce(const Call& call, Expr losses, Expr total_weight = {}) {
  const Reduction reduction = ReductionOf(call);
  if (reduction == Reduction::kNone) return losses;
  if (reduction == Reduction::kSum) return SumAll(losses);
  return SumAll(losses) / (total_weight ? Term(total_weight) : static_cast<double>(losses.size()));
}

// Losses over classes.

int ClassAxis(Expr scores) { return scores.rank() > 1 ? 1 : 0; }

// The labels as int64, refused when they run if they are no class, with -1 for the ignored ones.
Expr CheckedLabels(const Call& call) {
  const Expr scores = call[0];
  const Expr labels = call[1];
  Require(scores.rank() > 0, "the scores are a scalar, but need an axis of classes.");
  const int64_t classes = scores.dim(ClassAxis(scores));
  Shape samples = scores.shape();
  samples.erase(samples.begin() + ClassAxis(scores));
  if (labels.shape() != samples) {
    Refuse("the labels are ", ToString(labels), ", but scores of ", ToString(scores),
           " need one class number for each sample, in the shape ", flatgrad::ToString(samples),
           ". The classes lie along axis ", ClassAxis(scores), ".");
  }
  Require(classes > 0 || labels.size() == 0, "scores of ", ToString(scores), " have no classes.");
  if (call[2] && call[2].shape() != Shape{classes}) {
    Refuse("the weights are ", ToString(call[2]), ", but need one for each of the ", classes,
           " classes.");
  }
  primitives::CheckLabels check = {classes};
  if (call.Has("ignore_index")) check.ignored = call.Int("ignore_index");
  return Emit(check, {Cast(labels, kInt64)})[0];
}

// The element along `axis` that each label names. A label of -1 reads the last.
Expr Labelled(Expr values, Expr labels, int axis) {
  const Expr indices = LineByLine(ExpandDims(labels, axis), axis);
  return Reshape(Take(LineByLine(values, axis), AsIndices(indices)), labels.shape());
}

Expr UnlessIgnored(Expr values, Expr labels) { return Where(labels >= 0.0, values, 0); }

Expr ClassesLast(Expr scores) { return MoveAxis(scores, ClassAxis(scores), -1); }

// The share `smoothing` of each loss is the mean of those that all classes would have as labels.
Expr WeighAndReduce(const Call& call, Expr losses, Expr labels, double smoothing = 0) {
  Expr weights;  // What each sample counts for, unless that is 1 for all.
  if (call[2]) {
    weights = UnlessIgnored(Gather(call[2], labels, 0), labels);
    losses = losses * weights;
  } else if (call.Has("ignore_index")) {
    weights = Cast(labels >= 0.0, losses.dtype());
  }
  if (smoothing > 0) {
    const Expr all = LogSoftmax(ClassesLast(call[0]), -1);
    const Expr mean = Mean(call[2] ? Chain(call[2], all) : all, {-1});
    losses = losses * (1 - smoothing) - UnlessIgnored(mean, labels) * smoothing;
  }
  if (const Expr own = call[3]) {
    Require(own.shape() == labels.shape(), "the samples' weights are ", ToString(own),
            ", but need the shape of the labels, ", ToString(labels), ".");
    losses = Chain(own, losses);
    weights = weights ? weights * own : own;
  }
  return Reduce(call, losses, weights ? SumAll(weights) : Expr());
}

Expr NllLoss(const Call& call) {
  const Expr labels = CheckedLabels(call);
  const Expr losses = -Labelled(call[0], labels, ClassAxis(call[0]));
  return WeighAndReduce(call, UnlessIgnored(losses, labels), labels);
}

Exprs SoftmaxCrossEntropy(const Call& call) {
  const Expr labels = CheckedLabels(call);
  const Expr losses = Apply("row_cross_entropy", {ClassesLast(call[0]), labels});
  const double smoothing = call.Float("label_smoothing");
  Require(smoothing >= 0 && smoothing <= 1, "label_smoothing is ", smoothing,
          ", but must be from 0 to 1.");
  return {WeighAndReduce(call, losses, labels, smoothing), LogSoftmax(call[0], ClassAxis(call[0]))};
}

Expr RowCrossEntropy(Expr logits, Expr labels) {
  return UnlessIgnored(-Labelled(LogSoftmax(logits, -1), labels, labels.rank()), labels);
}

Exprs EmitCrossEntropy(Expr logits, Expr labels) {
  if (!Supports(primitives::CrossEntropy(), logits) || logits.size() == 0) return {};
  return Emit(primitives::CrossEntropy(), {logits, Cast(labels, kInt64)});
}

Expr FastCrossEntropy(Expr logits, Expr labels) {
  const Exprs forward = EmitCrossEntropy(logits, labels);
  return forward.empty() ? Expr() : forward[0];
}

Exprs FastCrossEntropyBp(const Backward& b) {
  const Exprs forward = EmitCrossEntropy(b[0], b[1]);
  if (forward.empty()) return {};
  return Emit(primitives::CrossEntropyBp(), {b[0], Cast(b[1], kInt64), forward[1], b.upstream()});
}

Expr NextTokens(const Call& call) {
  const Expr mask = call[1];
  Require(call[0].rank() > 0, "the tokens are a scalar, but need an axis of positions.");
  Require(!mask || mask.shape() == call[0].shape(), "the tokens are ", ToString(call[0]),
          ", but their mask is ", mask ? ToString(mask) : "", ".");
  const Expr tokens = Cast(call[0], kInt64);
  if (tokens.size() == 0) return tokens;
  const int64_t count = tokens.dim(-1) - 1;
  const Expr ignored = IntConstant(tokens, call.Int("ignore_index"));
  Expr next = Slice(tokens, -1, count > 0 ? 1 : 0, count);
  if (mask && count > 0)
    next = Where(And(Slice(mask, -1, 0, count), Slice(mask, -1, 1, count)), next, ignored);
  return Concat({next, BroadcastTo(ignored, Slice(tokens, -1, 0, 1).shape())}, -1);
}

void AddClassLosses(OpRegistry& registry) {
  const std::vector<AttrSpec> attrs = {{"reduction", "mean"},
                                       OptionalAttr("ignore_index", AttrType::kInt)};
  registry.Add({
      .name = "row_cross_entropy",
      .doc = "-log_softmax(logits)[..., label] for each label, or 0 for a label of -1.",
      .inputs = {"logits", Index("labels")},
      .internal = true,
      .expand = RowCrossEntropy,
      .fast = FastCrossEntropy,
      .fast_bp = FastCrossEntropyBp,
      .samples = {"[2,2]{3,3,0,1} int64[2]{0,-1} -> [2]{0.6931471805599453,0}"},
  });
  registry.Add({
      .name = "softmax_cross_entropy",
      .doc = "nll_loss of the log_softmax of logits [N, C, ...], which is the second output. "
             "label_smoothing spreads that share of each label over all classes, as in PyTorch. "
             "sample_weights, in the labels' shape, multiply each loss and what it counts for.",
      .kind = OpKind::kClassLoss,
      .inputs = {"logits", Index("labels"), Optional(Setting("weights")),
                 Optional(Setting("sample_weights"))},
      .outputs = {"loss", Optional("log_probabilities")},
      .attrs = {attrs[0], attrs[1], {"label_smoothing", 0.0}},
      .expand = SoftmaxCrossEntropy,
      .samples = {"[2,2]{3,3,5,5} int64[2]{0,1} -> []{0.6931471805599453} "
                  "<- [2,2]{-0.25,0.25,0.25,-0.25} _",
                  "[5,10] int32[5]~0..9", "[3,19] uint8[3]~0..18 outputs:2", "[4] int64[]{2}",
                  R"([2,3,4] int64[2,4]~0..2 [3]~0.5..2 ignore_index=1 reduction="sum")",
                  "[3,4] int64[3]{1,-100,3} [4]~0.5..2 ignore_index=-100",
                  R"([0,3] int64[0] reduction="none")",
                  "[1,2]{0,1} int64[1]{1} label_smoothing=0.2 -> []{0.4132616875182228}",
                  "[2,2]{0,1,0,1} int64[2]{1,0} _ [2]{3,1} -> []{0.5632616875182228}",
                  "[2,3,2] int64[2,2]{0,1,2,2} [3]~0.5..2 [2,2]~0.5..2 ignore_index=1 "
                  "label_smoothing=0.1",
                  "[2,2]{1000,-inf,nan,1} int64[2]{0,7} ignore_index=7 kink -> []{0} "
                  "<- [2,2]{0,0,0,0} _"},
      .rejects = {{"[2,3] int64[2]{1,3}", "label 3 at position 1"},
                  {"[2,3] int64[2]{-1,0}", "label -1"},
                  {"[2,3] int64[2,3]~0..1", "one class number for each sample"},
                  {"[2,3] int64[2]{0,1} [2]", "each of the 3 classes"},
                  {"[2,3] int64[2]{0,1} _ [3]", "the shape of the labels"},
                  {"[2,3] int64[2]{0,1} label_smoothing=2.0", "from 0 to 1"},
                  {R"([2,3] int64[2]{0,1} reduction="max")", "mean"}},
  });
  registry.Add({
      .name = "next_tokens",
      .doc = "The token that follows each one along the last axis, as int64. It is ignore_index "
             "for the last, and where the mask is false for either of the two.",
      .inputs = {Index("tokens"), Optional(Condition("mask"))},
      .attrs = {{"ignore_index", -100}},
      .no_gradient = true,
      .expand = NextTokens,
      .samples = {"int32[2,3]{1,2,3,4,5,6} -> int64[2,3]{2,3,-100,5,6,-100}",
                  "int64[5]{1,2,3,4,5} bool[5]{0,1,1,0,0} ignore_index=9 -> int64[5]{9,3,9,9,9}",
                  "int64[2,1]{1,2} bool[2,1]{1,1} -> int64[2,1]{-100,-100}"},
      .rejects = {{"int64[2]{1,2} bool[3]{1,1,1}", "their mask"}},
  });
  registry.Add({
      .name = "nll_loss",
      .doc = "Minus the log-probability of each label, times its class's weight, for "
             "log-probabilities [N, C, ...] and labels [N, ...]. The reduction is \"mean\", "
             "\"sum\" or \"none\"; the mean divides by the samples' total weight. Samples labelled "
             "ignore_index count for nothing, and any other label outside the classes is refused.",
      .kind = OpKind::kClassLoss,
      .inputs = {"log_probabilities", Index("labels"), Optional(Setting("weights"))},
      .outputs = {"loss"},
      .attrs = attrs,
      .expand = NllLoss,
      .samples = {"[2,2]{-1,-2,-3,-4} int64[2]{1,0} -> []{2.5}",
                  "[2,2]{-1,-2,-3,-4} int64[2]{1,0} [2]{3,1} -> []{2.75}",
                  "[2,2]{-1,-2,-3,-4} int64[2]{1,0} ignore_index=0 -> []{2}",
                  R"([1,2,2]{-1,-2,-3,-4} int64[1,2]{1,0} reduction="none" -> [1,2]{3,2})"},
      .rejects = {{"[2,3] int64[2]{1,5}", "label 5"}},
  });
}

// Losses of each element against its target.

// Broadcasting [N, 1] against [N] would quietly give a wrong loss, so it is refused.
Expr TargetsOf(const Call& call) {
  if (call[0].shape() != call[1].shape()) {
    Refuse("the predictions are ", ToString(call[0]), ", but the targets are ", ToString(call[1]),
           ". Reshape or broadcast one to the shape of the other.");
  }
  return call[1];
}

Expr UpstreamOfEach(const Backward& b) {
  const bool mean = ReductionOf(b) == Reduction::kMean;
  return mean ? b.upstream() / static_cast<double>(b[0].size()) : b.upstream();
}

// Chain keeps an infinite logit on the right side from giving 0 * inf.
Expr SigmoidCrossEntropy(const Call& call) {
  const Expr x = call[0];
  const Expr z = TargetsOf(call);
  return Reduce(call, Chain(1 - z, Relu(x)) + Chain(z, Relu(-x)) + Log1p(Exp(-Abs(x))));
}

// By hand, since the pieces above have kinks at 0 that cancel. The slope is sigmoid(x) - z, written
// so that it keeps its digits where the sigmoid rounds to 1.
Exprs SigmoidCrossEntropyBp(const Backward& b) {
  const Expr upstream = UpstreamOfEach(b);
  const Expr slope = (1 - b[1]) * Sigmoid(b[0]) - b[1] * Sigmoid(-b[0]);
  return {Chain(upstream, slope), Chain(upstream, -b[0])};
}

Expr FlooredLog(Expr p) { return Maximum(Log(p), -100); }
Expr FlooredLogOfRest(Expr p) { return Maximum(Log1p(-p), -100); }

Expr BinaryCrossEntropy(const Call& call) {
  const Expr z = TargetsOf(call);
  return Reduce(call, (z - 1) * FlooredLogOfRest(call[0]) - z * FlooredLog(call[0]));
}

Exprs BinaryCrossEntropyBp(const Backward& b) {
  const Expr p = b[0];
  const Expr upstream = UpstreamOfEach(b);
  return {Chain(upstream, (p - b[1]) / Maximum(p * (1 - p), 1e-12)),
          Chain(upstream, FlooredLogOfRest(p) - FlooredLog(p))};
}

Op ElementLoss(Op op) {
  op.kind = OpKind::kElementLoss;
  op.outputs = {"loss"};
  op.attrs = {{"reduction", "mean"}};
  return op;
}

void AddElementLosses(OpRegistry& registry) {
  registry.Add(ElementLoss({
      .name = "sigmoid_cross_entropy",
      .doc = "binary_cross_entropy of sigmoid(logits), accurate for logits of any size.",
      .inputs = {"logits", "targets"},
      .expand = SigmoidCrossEntropy,
      .bp = SigmoidCrossEntropyBp,
      .samples = {"[2]{0,0} [2]{1,0} -> []{0.6931471805599453} <- [2]{-0.25,0.25} [2]{0,0}",
                  "[3,7]~-6..6 [3,7]~0..1",
                  R"([3]{1000,-1000,inf} [3]{0,0,1} reduction="none" kink -> [3]{1000,0,0})"},
      .rejects = {{"[3,1] [3]", "Reshape"}},
  }));
  registry.Add(ElementLoss({
      .name = "binary_cross_entropy",
      .doc = "-z log(p) - (1 - z) log(1 - p) for probabilities p and targets z of one shape. "
             "As in PyTorch, each logarithm is at least -100, and the slope's divisor "
             "p (1 - p) is at least 1e-12.",
      .inputs = {"probabilities", "targets"},
      .expand = BinaryCrossEntropy,
      .bp = BinaryCrossEntropyBp,
      .samples = {"[2]{0.5,0.25} [2]{0,1} -> []{1.0397207708399179}",
                  R"([3,7]~0.1..0.9 [3,7]~0..1 reduction="sum")",
                  R"([3]{0,1,0} [3]{0,1,1} reduction="none" kink -> [3]{0,0,100})"},
  }));
  registry.Add(ElementLoss({
      .name = "mean_squared_error",
      .doc = "The squared difference of predictions and targets of one shape. The reduction "
             "is \"mean\", \"sum\" or \"none\", over all elements.",
      .inputs = {"predictions", "targets"},
      .expand =
          [](const Call& call) {
            return Reduce(call, Apply("squaredsubtract", {call[0], TargetsOf(call)}));
          },
      .samples = {"[2]{1,5} [2]{2,2} -> []{5} <- [2]{-1,3} [2]{1,-3}",
                  R"([3,7] [3,7] reduction="none")"},
      .rejects = {{"[3,1] [3]", "Reshape"}},
  }));
}

}  // namespace

void AddLossesOps(OpRegistry& registry) {
  AddClassLosses(registry);
  AddElementLosses(registry);
}

}  // namespace flatgrad::ops
