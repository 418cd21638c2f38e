// One step of an optimizer, as pure ops: each gives the new weights and its new state. The formulas
// are PyTorch's.
#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

// average * decay + x * (1 - decay), which never lingers among the slow subnormals.
Expr MovingAverage(Expr average, Expr x, double decay) {
  return EmitElement(ElementOp::kMovingAverage, {average, x, Scalar(x, 1 - decay)});
}

Expr Sgd(Expr weights, Expr gradient, Expr rate) {
  return MulAdd(gradient, -Cast(rate, weights.dtype()), weights);
}

Exprs Momentum(const Call& call) {
  const Expr weights = call[0];
  const double momentum = call.Float("momentum");
  const bool rate_inside = call.Bool("rate_in_velocity");
  const Expr gradient = rate_inside ? call[1] * -Cast(call[3], weights.dtype()) : call[1];
  const Expr velocity = MovingAverage(call[2], ZerosLike(gradient), momentum) + gradient;
  const Expr direction = call.Bool("nesterov") ? MulAdd(velocity, momentum, gradient) : velocity;
  return {rate_inside ? weights + direction : Sgd(weights, direction, call[3]), velocity};
}

// 1 - beta^step in float64, for the step that is the last operand.
Expr BiasCorrection(const Call& call, const char* beta) {
  return 1 - Pow(call.Float(beta), Cast(call.inputs().back(), kFloat64));
}

// The rate, which is the last operand but one, with the mean's bias correction.
Expr CorrectedRate(const Call& call) {
  return Cast(call.inputs().end()[-2], kFloat64) / BiasCorrection(call, "beta1");
}

Expr MeanOf(const Call& call) { return MovingAverage(call[2], call[1], call.Float("beta1")); }
Expr SquareOf(const Call& call, Expr average) {
  return MovingAverage(average, call[1] * call[1], call.Float("beta2"));
}

// Both bias corrections move into two scalars.
Expr AdamWeights(const Call& call, Expr mean, Expr square) {
  const Expr root = Sqrt(BiasCorrection(call, "beta2"));
  const Expr epsilon =
      call.Float("epsilon") * (call.Bool("uncorrected_epsilon") ? Scalar(root, 1) : root);
  return Sgd(call[0], mean / (Sqrt(square) + Cast(epsilon, mean.dtype())),
             CorrectedRate(call) * root);
}

Exprs Adam(const Call& call) {
  const Expr mean = MeanOf(call);
  const Expr square = SquareOf(call, call[3]);
  return {AdamWeights(call, mean, square), mean, square};
}

Exprs AmsGrad(const Call& call) {
  const Expr mean = MeanOf(call);
  const Expr square = SquareOf(call, call[3]);
  const Expr peak = Maximum(call[4], square);
  return {AdamWeights(call, mean, peak), mean, square, peak};
}

Exprs Nadam(const Call& call) {
  const Expr mean = MeanOf(call);
  const Expr square = SquareOf(call, call[3]);
  const Expr ahead = MovingAverage(mean, call[1], call.Float("beta1"));
  return {Sgd(call[0], ahead / (Sqrt(square) + call.Float("epsilon")), CorrectedRate(call)), mean,
          square};
}

Exprs Adamax(const Call& call) {
  const Expr mean = MeanOf(call);
  const Expr peak = Maximum(call[3] * call.Float("beta2"), Abs(call[1]) + call.Float("epsilon"));
  return {Sgd(call[0], mean / peak, CorrectedRate(call)), mean, peak};
}

Exprs StepOverRoot(const Call& call, Expr square) {
  return {Sgd(call[0], call[1] / (Sqrt(square) + call.Float("epsilon")), call[3]), square};
}

Exprs RmsProp(const Call& call) { return StepOverRoot(call, SquareOf(call, call[2])); }
Exprs Adagrad(const Call& call) { return StepOverRoot(call, MulAdd(call[1], call[1], call[2])); }

Exprs Adadelta(const Call& call) {
  const double epsilon = call.Float("epsilon");
  const Expr square = SquareOf(call, call[2]);
  const Expr update = Sqrt(call[3] + epsilon) / Sqrt(square + epsilon) * call[1];
  return {Sgd(call[0], update, call[4]), square,
          MovingAverage(call[3], update * update, call.Float("beta2"))};
}

// Takes an op whose inputs are its states. The operands are then the weights, the gradient, the
// states and the rate, and the results are the weights and the states.
Op Updating(Op op) {
  op.outputs = Joined<std::vector<Port>>({"weights"}, op.inputs);
  op.inputs.insert(op.inputs.begin(), {"weights", "gradient"});
  op.inputs.push_back(Untyped("rate"));
  op.no_gradient = true;
  return op;
}

// The same with the step as a last operand, and the attributes that Adam's relatives share.
Op LikeAdam(Op op) {
  op = Updating(std::move(op));
  op.inputs.push_back(Index("step"));
  op.attrs.insert(op.attrs.begin(), {{"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 1e-8}});
  return op;
}

}  // namespace

void AddOptimizersOps(OpRegistry& registry) {
  registry.Add(Updating({
      .name = "sgd_step",
      .doc = "weights - rate * gradient.",
      .expand = Sgd,
      .samples = {"[2]{1,2} [2]{4,-2} float64[]{0.25} -> [2]{0,2.5}"},
  }));
  registry.Add(Updating({
      .name = "momentum_step",
      .doc = "sgd_step along the new velocity = momentum * velocity + gradient or, with nesterov, "
             "along gradient + momentum times that. With rate_in_velocity, the gradient is "
             "multiplied by -rate before and not after.",
      .inputs = {"velocity"},
      .attrs = {{"momentum", 0.9}, {"nesterov", false}, {"rate_in_velocity", false}},
      .expand = Momentum,
      .samples = {"[1]{1} [1]{2} [1]{4} float64[]{0.5} momentum=0.5 -> [1]{-1} [1]{4}",
                  "[1]{1} [1]{2} [1]{8} float64[]{0.5} momentum=0.5 nesterov=true "
                  "-> [1]{-1.5} [1]{6}",
                  "[1]{1} [1]{2} [1]{-4} float64[]{0.5} momentum=0.5 nesterov=true "
                  "rate_in_velocity=true -> [1]{-1.5} [1]{-3}"},
  }));
  registry.Add(LikeAdam({
      .name = "adam_step",
      .doc = "Adam's update. mean and square are the moving averages of the gradient and of its "
             "square, and step counts from 1. With uncorrected_epsilon, epsilon is added to "
             "sqrt(square) before its bias correction.",
      .inputs = {"mean", "square"},
      .attrs = {{"uncorrected_epsilon", false}},
      .expand = Adam,
      .samples = {"[2]{1,1} [2]{2,-4} [2]{0,0} [2]{0,0} float64[]{0.5} int64[]{1} epsilon=0 "
                  "-> [2]{0.5,1.5} [2]{0.2,-0.4} [2]{0.004,0.016}",
                  "[1]{1} [1]{4} [1]{2} [1]{8} float64[]{1} int64[]{2} beta1=0.5 beta2=0.5 "
                  "epsilon=4 -> [1]{0.5} [1]{3} [1]{12}",
                  "[1]{1} [1]{4} [1]{0} [1]{0} float64[]{1} int64[]{1} beta1=0.5 beta2=0.75 "
                  "epsilon=2 uncorrected_epsilon=true -> [1]{0.5} [1]{2} [1]{4}"},
  }));
  registry.Add(LikeAdam({
      .name = "amsgrad_step",
      .doc = "adam_step that divides by the root of peak, the greatest square so far.",
      .inputs = {"mean", "square", "peak"},
      .attrs = {{"uncorrected_epsilon", false}},
      .expand = AmsGrad,
      .samples = {"[1]{1} [1]{4} [1]{0} [1]{0} [1]{16} float64[]{1} int64[]{1} beta1=0.5 "
                  "beta2=0.75 epsilon=0 -> [1]{0.5} [1]{2} [1]{4} [1]{16}"},
  }));
  registry.Add(LikeAdam({
      .name = "nadam_step",
      .doc = "Nadam as ND4J has it: subtracts rate * (beta1 * mean + (1 - beta1) * gradient) / (1 "
             "- beta1^step) / (sqrt(square) + epsilon), with adam_step's new mean and square.",
      .inputs = {"mean", "square"},
      .expand = Nadam,
      .samples = {"[1]{1} [1]{4} [1]{0} [1]{0} float64[]{1} int64[]{1} beta1=0.5 beta2=0.75 "
                  "epsilon=1 -> [1]{-1} [1]{2} [1]{4}"},
  }));
  registry.Add(LikeAdam({
      .name = "adamax_step",
      .doc = "Adamax: Adam's corrected mean over peak = max(beta2 * peak, abs(gradient) + "
             "epsilon).",
      .inputs = {"mean", "peak"},
      .expand = Adamax,
      .samples = {"[2]{1,1} [2]{4,-4} [2]{0,0} [2]{16,0} float64[]{1} int64[]{1} beta1=0.5 "
                  "beta2=0.5 epsilon=0 -> [2]{0.5,2} [2]{2,-2} [2]{8,4}"},
  }));
  registry.Add(Updating({
      .name = "rmsprop_step",
      .doc = "sgd_step along gradient / (sqrt(square) + epsilon), where square is the moving "
             "average of the gradient's square.",
      .inputs = {"square"},
      .attrs = {{"beta2", 0.99}, {"epsilon", 1e-8}},
      .expand = RmsProp,
      .samples = {"[1]{1} [1]{4} [1]{2} float64[]{0.5} beta2=0.5 epsilon=1 -> [1]{0.5} [1]{9}"},
  }));
  registry.Add(Updating({
      .name = "adagrad_step",
      .doc = "rmsprop_step with the sum of all squares in place of their average.",
      .inputs = {"square"},
      .attrs = {{"epsilon", 1e-10}},
      .expand = Adagrad,
      .samples = {"[1]{1} [1]{4} [1]{9} float64[]{1} epsilon=3 -> [1]{0.5} [1]{25}"},
  }));
  registry.Add(Updating({
      .name = "adadelta_step",
      .doc = "sgd_step along update = gradient * sqrt(update_square + epsilon) / sqrt(square + "
             "epsilon), with the new moving average of the gradient's square and the old one of "
             "the update's.",
      .inputs = {"square", "update_square"},
      .attrs = {{"beta2", 0.9}, {"epsilon", 1e-6}},
      .expand = Adadelta,
      .samples = {"[1]{1} [1]{4} [1]{14} [1]{3} float64[]{1} beta2=0.5 epsilon=1 "
                  "-> [1]{-1} [1]{15} [1]{3.5}"},
  }));
}

}  // namespace flatgrad::ops
