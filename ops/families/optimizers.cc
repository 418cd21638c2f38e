// One step of an optimizer, as pure ops: each gives the new weights and its new state. The formulas
// are PyTorch's.
#include "flatgrad/ops/emit.h"
#include "flatgrad/ops/registry.h"

namespace flatgrad::ops {
namespace {

// average * decay + x * (1 - decay), which never lingers among the slow subnormals.
Expr MovingAverage(Expr average, Expr x, double decay) {
  return EmitElement(ElementOp::kMovingAverage, {average, x, Scalar(x, 1 - decay)});
}

Expr Sgd(Expr weights, Expr gradient, Expr rate) {
  return MulAdd(gradient, -Cast(rate, weights.dtype()), weights);
}

Exprs Adam(const Call& call) {
  const Expr weights = call[0];
  const Expr gradient = call[1];
  const Expr mean = MovingAverage(call[2], gradient, call.Float("beta1"));
  const Expr square = MovingAverage(call[3], gradient * gradient, call.Float("beta2"));
  // Both bias corrections move into two scalars, worked out in float64.
  const Expr step = Cast(call[5], kFloat64);
  const Expr root = Sqrt(1 - Pow(call.Float("beta2"), step));
  const Expr rate = Cast(call[4], kFloat64) * root / (1 - Pow(call.Float("beta1"), step));
  const Expr epsilon = Cast(call.Float("epsilon") * root, weights.dtype());
  return {Sgd(weights, mean / (Sqrt(square) + epsilon), rate), mean, square};
}

}  // namespace

void AddOptimizersOps(OpRegistry& registry) {
  registry.Add({
      .name = "sgd_step",
      .doc = "weights - rate * gradient.",
      .inputs = {"weights", "gradient", Untyped("rate")},
      .no_gradient = true,
      .expand = Sgd,
      .samples = {"[2]{1,2} [2]{4,-2} float64[]{0.25} -> [2]{0,2.5}"},
  });
  registry.Add({
      .name = "adam_step",
      .doc = "Adam's update. mean and square are the moving averages of the gradient and of its "
             "square, and step counts from 1.",
      .inputs = {"weights", "gradient", "mean", "square", Untyped("rate"), Index("step")},
      .outputs = {"weights", "mean", "square"},
      .attrs = {{"beta1", 0.9}, {"beta2", 0.999}, {"epsilon", 1e-8}},
      .no_gradient = true,
      .expand = Adam,
      .samples = {"[2]{1,1} [2]{2,-4} [2]{0,0} [2]{0,0} float64[]{0.5} int64[]{1} epsilon=0 "
                  "-> [2]{0.5,1.5} [2]{0.2,-0.4} [2]{0.004,0.016}",
                  "[1]{1} [1]{4} [1]{2} [1]{8} float64[]{1} int64[]{2} beta1=0.5 beta2=0.5 "
                  "epsilon=4 -> [1]{0.5} [1]{3} [1]{12}"},
  });
}

}  // namespace flatgrad::ops
