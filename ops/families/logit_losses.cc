// libnd4j's losses that take no weights for their samples and reduce nothing over the batch.
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/ctc.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// The operands of primitives::Ctc. Labels past a sample's length become blanks.
Exprs CtcOperands(const Call& call) {
  const Expr labels = call[0];
  const Expr scores = call[1];
  Require(scores.rank() == 3 && labels.rank() == 2 && labels.dim(0) == scores.dim(0) &&
              call[2].shape() == Shape{scores.dim(0)} && call[3].shape() == call[2].shape(),
          "labels ", ToString(labels), ", logits ", ToString(scores), " and the lengths ",
          ToString(call[2]), " and ", ToString(call[3]),
          " must be [batch, longest], [batch, frames, classes] and [batch].");
  const int64_t blank = call.Int("blank_index");
  Require(blank >= 0 && blank < scores.dim(2), "blank_index is ", blank, ", but there are ",
          scores.dim(2), " classes, numbered from 0");
  const Expr lengths = CheckedUpTo(call[2], labels.dim(1), "label length");
  const Expr blanks = Full(labels, {kInt64, labels.shape()}, static_cast<double>(blank));
  const Expr used = Arange(labels, labels.dim(1)) < ExpandDims(lengths, 1);
  const Expr own = CheckedUpTo(Where(used, AsIndices(labels), blanks), scores.dim(2) - 1, "label");
  const Expr pairs =
      Reshape(Apply("stack", {blanks, own}, {{"axis", 2}}), {labels.dim(0), 2 * labels.dim(1)});
  return {scores, Concat({pairs, FullAlong(pairs, 1, 1, static_cast<double>(blank))}, 1),
          CheckedUpTo(call[3], scores.dim(1), "logit length"), 2 * lengths + 1};
}

// The definition, which has steps for each frame.
Expr CtcLoss(const Call& call) {
  const Exprs operands = CtcOperands(call);
  const Expr scores = call[1];
  const Expr states = operands[1];
  const int64_t count = states.dim(1);
  const auto earlier = [&](Expr x, int64_t by, double first) {
    return Slice(Concat({FullAlong(x, 1, by, first), x}, 1), 1, 0, count);
  };
  const auto join = [](Expr x, Expr y) { return Apply("logaddexp", {x, y}); };
  const Expr skips = NotEqual(states, earlier(states, 2, -1));
  const Expr place = Arange(states, count);
  Expr paths = Where(Equal(place, 0), Full(scores, {kFloat64, states.shape()}, 0), -HUGE_VAL);
  for (int64_t frame = 0; frame < scores.dim(1); ++frame) {
    const Expr own =
        Apply("gather_elements", {Squeeze(Slice(scores, 1, frame, 1), 1), states}, {{"axis", 1}});
    const Expr joined = join(join(paths, earlier(paths, 1, -HUGE_VAL)),
                             Where(skips, earlier(paths, 2, -HUGE_VAL), -HUGE_VAL));
    paths = Where(ExpandDims(operands[2], 1) > static_cast<double>(frame), joined + own, paths);
  }
  const auto from_end = [&](double back) {
    return Max(Where(Equal(place, ExpandDims(operands[3], 1) - back), paths, -HUGE_VAL), {1});
  };
  const Expr total = join(from_end(1), from_end(2));
  return Cast(Where(Equal(total, -HUGE_VAL), HUGE_VAL, 0 - total), scores.dtype());
}

Exprs FusedCtc(const Call& call) {
  if (call[1].size() == 0 || !Supports(primitives::Ctc(), call[1])) return {};
  return Emit(primitives::Ctc(), CtcOperands(call));
}

Expr FastCtc(const Call& call) {
  const Exprs results = FusedCtc(call);
  return results.empty() ? Expr() : results[0];
}

Exprs FastCtcBp(const Backward& b) {
  const Exprs results = FusedCtc(b);
  if (results.empty()) return {};
  return {Expr(), Chain(Reshape(b.upstream(), {-1, 1, 1}), results[1])};
}

// A label of 0 adds nothing, even for a class whose logit is -inf.
Expr DenseEntropy(const Call& call) {
  Require(call[0].shape() == call[1].shape(), "logits ", ToString(call[0]), " and labels ",
          ToString(call[1]), " must have one shape");
  const int64_t axis = call.Int("classes_dim");
  return -Sum(Apply("chain", {call[1], LogSoftmax(call[0], axis)}), {axis});
}

Expr SparseEntropy(Expr labels, Expr logits) {
  Require(logits.rank() > 0 &&
              IntSpan(labels.shape()) == IntSpan(logits.shape()).first(logits.rank() - 1),
          "labels ", ToString(labels), " must have the shape of logits ", ToString(logits),
          " without its last axis");
  const Expr losses =
      Apply("softmax_cross_entropy",
            {Reshape(logits, {labels.size(), logits.dim(-1)}), Reshape(labels, {labels.size()})},
            {{"reduction", "none"}});
  return Reshape(losses, labels.shape());
}

Expr WeightedEntropy(Expr targets, Expr logits, Expr weights) {
  return weights * targets * Apply("softplus", {-logits}) +
         (1 - targets) * Apply("softplus", {logits});
}

}  // namespace

void AddLogitLossesOps(OpRegistry& registry) {
  registry.Add({
      .name = "ctc_loss",
      .doc = "Minus the log-likelihood of each sample's labels [batch, longest], summed over all "
             "alignments with the frames of logits [batch, frames, classes], which are already "
             "log-probabilities. What lies past a sample's lengths is not read. With too few "
             "frames the loss is inf, and its gradient 0.",
      .inputs = {Index("labels"), "logits", Index("label_lengths"), Index("logit_lengths")},
      .outputs = {"loss"},
      .attrs = {{"blank_index", 0}},
      .expand = CtcLoss,
      .fast = FastCtc,
      .fast_bp = FastCtcBp,
      .samples = {"int32[1,1]{1} [1,2,2]{-1,-1,-1,-1} int32[1]{1} int32[1]{2} -> [1]{0.9013877} "
                  "<- _ [1,2,2]{-0.3333333,-0.6666667,-0.3333333,-0.6666667}",
                  "int32[3,3]{0,0,1,1,9,9,9,9,9} [3,5,3] int32[3]{3,1,0} int32[3]{5,3,2} "
                  "blank_index=2",
                  "int32[1,2]{1,1} [1,2,2] int32[1]{2} int32[1]{2} kink -> [1]{inf} "
                  "<- _ [1,2,2]{0,0,0,0}"},
      .rejects = {{"int32[1,1]{2} [1,2,2] int32[1]{1} int32[1]{2}", "label 2"},
                  {"int32[1,1]{1} [1,2,2] int32[1]{1} int32[1]{3}", "logit length 3"}},
  });
  registry.Add({
      .name = "softmax_cross_entropy_loss_with_logits",
      .doc = "-sum(labels * log_softmax(logits)) along an axis. The labels need not sum to 1.",
      .inputs = {"logits", "labels"},
      .outputs = {"loss"},
      .attrs = {{"classes_dim", -1}},
      .expand = DenseEntropy,
      .samples = {"[2]{1,1} [2]{1,2} -> []{2.0794415}", "[3,4] [3,4]~0..1 classes_dim=0"},
  });
  registry.Add({
      .name = "sparse_softmax_cross_entropy_loss_with_logits",
      .doc = "-log_softmax(logits) at each label, with the classes along the last axis.",
      .inputs = {Index("labels"), "logits"},
      .outputs = {"loss"},
      .expand = SparseEntropy,
      .samples = {"int32[1]{1} [1,2]{1,1} -> [1]{0.6931472}", "int64[2,3]~0..3 [2,3,4]"},
      .rejects = {{"int32[2] [3,2]", "without its last axis"}},
  });
  registry.Add({
      .name = "weighted_cross_entropy_with_logits",
      .doc = "The cross-entropy of sigmoid(logits), in which the part for a target of 1 has a "
             "weight. The three broadcast.",
      .inputs = {"targets", "logits", "weights"},
      .outputs = {"loss"},
      .expand = WeightedEntropy,
      .samples = {"[2]{1,0} [2]{0,200} []{2} -> [2]{1.3862944,200}", "[2,3]~0..1 [2,3] [3]"},
  });
  registry.Add({
      .name = "l2_loss",
      .doc = "Half of the sum of all squares.",
      .inputs = {"x"},
      .outputs = {"loss"},
      .expand = [](Expr x) { return 0.5 * SumAll(Square(x)); },
      .samples = {"[2]{3,4} -> []{12.5}"},
  });
}

}  // namespace flatgrad::ops
