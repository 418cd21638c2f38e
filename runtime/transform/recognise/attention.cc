// softmax(q k') v, where either factor may carry a scale of its own, the scores may be scaled,
// shifted and filled in any order, and the weights may be guarded against queries that see nothing.
#include <algorithm>
#include <cmath>
#include <limits>

#include "base/joined.h"
#include "ops/language/tracer.h"
#include "runtime/transform/recognise/match.h"
#include "runtime/transform/recognise/matrix_product.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;

constexpr size_t kMostSteps = 8;  // On either side of the softmax.

// A value, and whether a wanted gradient may flow through it.
struct Operand {
  ValueId value = kNoValue;
  bool varies = true;

  // A partner traces every operand, which would hide the number.
  std::optional<double> Number(const Values& values) const {
    if (varies) return std::nullopt;
    const Expr x = values.at(value);
    return x.tracer().Wrap(x.value()).Uniform();
  }
};

Operand OperandAt(const Match& match, const Node& node, int index) {
  return {node.inputs[index], match.Varies(node.inputs[index])};
}

// A value that may be another times a number, or over one.
struct Scaled {
  ValueId value = kNoValue;
  Operand left;  // Of the product or quotient, if it is one.
  Operand right;
  bool divides = false;

  // The value without its number, which joins `scale`.
  Expr Split(const Values& values, double& scale) const {
    const Expr whole = values.at(value);
    const bool swaps = !divides && left.Number(values);
    const std::optional<double> number = (swaps ? left : right).Number(values);
    if (!number) return whole;
    const Expr x = values.at((swaps ? right : left).value);
    if (x.type() != whole.type()) return whole;
    scale *= divides ? 1 / *number : *number;
    return x;
  }
};

Scaled TakeScaled(Match& match, ValueId value) {
  const Node* quotient = match.TakeUnshared(value, {"divide"}, 2);
  const Node* node = quotient != nullptr ? quotient : match.TakeUnshared(value, {"multiply"}, 2);
  if (node == nullptr) return {value};
  return {value, OperandAt(match, *node, 0), OperandAt(match, *node, 1), quotient != nullptr};
}

// One node on the way from the first product to the softmax, or from there to the second.
struct Step {
  enum Kind : uint8_t { kMultiply, kDivide, kAdd, kSubtract, kFill, kCast, kReshape, kDropout };

  Kind kind;
  ValueId input;
  ValueId result;
  Operand other;
  ValueId condition = kNoValue;
  bool fills_where_true = false;

  Expr Seen(const Values& values) const {
    const Expr given = Cast(values.at(condition), kBool);
    return fills_where_true ? Not(given) : given;
  }
};

// Takes the node that makes `value`, and tries each way to read it as a step.
bool TakeStep(Match& match, ValueId value, absl::FunctionRef<bool(const Step&)> attempt) {
  const auto as = [&](Step::Kind kind, Walk::Choice op, int input, int other = -1) {
    return match.Try([&] {
      const Node* node = match.Take(value, {op}, kind == Step::kFill ? 3 : other < 0 ? 1 : 2);
      if (node == nullptr) return false;
      Step step = {kind, node->inputs[input], value};
      if (other >= 0) step.other = OperandAt(match, *node, other);
      if (kind == Step::kFill) step.condition = node->inputs[0];
      step.fills_where_true = kind == Step::kFill && other == 1;
      return attempt(step);
    });
  };
  return as(Step::kAdd, "add", 0, 1) || as(Step::kAdd, "add", 1, 0) ||
         as(Step::kSubtract, "subtract", 0, 1) || as(Step::kMultiply, "multiply", 0, 1) ||
         as(Step::kMultiply, "multiply", 1, 0) || as(Step::kDivide, "divide", 0, 1) ||
         as(Step::kFill, "where", 2, 1) || as(Step::kFill, "where", 1, 2) ||
         as(Step::kCast, OpKind::kCopyOrCast, 0) || as(Step::kReshape, OpKind::kReshape, 0) ||
         as(Step::kDropout, OpKind::kDropout, 0);
}

// where(seen, product * scale, fill) + bias, which is what any steps on the scores add up to.
struct Scores {
  double scale = 1;
  Expr seen;
  float fill = 0;
  Expr bias;
  Shape shape;  // In which the latest mask was applied.
  bool zero_if_blind = false;

  void Multiply(double factor) {
    scale *= factor;
    fill *= static_cast<float>(factor);
    if (bias) bias = bias * factor;
  }
  void Add(Expr term) { bias = bias ? bias + term : term; }
  void Fill(Expr kept, Expr with, std::optional<double> number) {
    if (number && (!seen || fill == *number)) {
      if (bias) bias = Where(kept, bias, 0);
      fill = static_cast<float>(*number);
    } else {
      if (seen) Add(Where(seen, Scalar(with, 0), fill));
      bias = bias ? Where(kept, bias, with) : Where(kept, 0, with);
      fill = 0;
    }
    seen = seen ? And(seen, kept) : kept;
  }

  bool Apply(const Step& step, const Values& values) {
    if (step.other.value == kNoValue) return true;
    const Expr other = values.at(step.other.value);
    const std::optional<double> number = step.other.Number(values);
    if (step.kind == Step::kMultiply || step.kind == Step::kDivide) {
      if (number) Multiply(step.kind == Step::kDivide ? 1 / *number : *number);
      return number.has_value();
    }
    const Expr result = values.at(step.result);
    if (other.dtype() != result.dtype()) return false;
    for (Expr* mask : {&seen, &bias}) {
      if (*mask && shape != result.shape())
        *mask = Reshape(BroadcastTo(*mask, shape), result.shape());
    }
    shape = result.shape();
    if (step.kind == Step::kFill) {
      Fill(step.Seen(values), other, number);
    } else {
      Add(step.kind == Step::kAdd ? other : -other);
    }
    return true;
  }
};

// Whether a step keeps each matrix of scores as it is, but for the elements' values. Scores of 16
// bits may pass through float32, in which the fused op keeps them anyway.
bool KeepsMatrices(const Step& step, const Values& values, DType dtype) {
  const Expr input = values.at(step.input);
  const Expr result = values.at(step.result);
  if (step.kind == Step::kDropout) return result.value() == input.value();
  return (result.dtype() == dtype || result.dtype() == kFloat32) && result.rank() >= 2 &&
         input.rank() >= 2 && result.size() == input.size() &&
         IntSpan(result.shape()).last(2) == IntSpan(input.shape()).last(2);
}

// An operand of a product that gives or takes `scores`, with the heads of `shape` instead.
Expr WithHeadsOf(const Shape& shape, Expr x, Expr scores) {
  if (scores.shape() == shape) return x;
  const auto with_heads = [&](const Shape& of) {
    return Joined(Shape(of.begin(), of.end() - 2), {x.dim(-2), x.dim(-1)});
  };
  const Shape all = with_heads(scores.shape());
  return BroadcastShapes(x.shape(), all) == all ? Reshape(BroadcastTo(x, all), with_heads(shape))
                                                : Expr();
}

struct Attention {
  MatrixProduct first;
  Scaled q;
  Scaled k;
  std::vector<Step> before;  // The softmax, in their order.
  ValueId softmax = kNoValue;
  int64_t axis = -1;
  std::vector<Step> after;
  ValueId nan_test = kNoValue;  // By which PyTorch's export puts 0 in the place of NaN.
  MatrixProduct second;

  bool TakeScores(Match& match, ValueId value, size_t steps) {
    if (steps > 0) {
      return match.IsUnshared(value) && TakeStep(match, value, [&](const Step& step) {
               if (!TakeScores(match, step.input, steps - 1)) return false;
               before.push_back(step);
               return true;
             });
    }
    if (!match.IsUnshared(value) || !first.TakeMaking(match, value)) return false;
    q = TakeScaled(match, first.left);
    k = TakeScaled(match, first.right);
    return true;
  }

  // The shortest way back is tried first, since a mask may come from a product too.
  bool TakeSoftmax(Match& match, ValueId value) {
    const Node* node = match.Take(softmax = value, {"softmax"});
    const Attr given = node != nullptr ? AttrOr(*node, "axis", -1) : Attr(false);
    if (given.type() != AttrType::kInt) return false;
    axis = given.AsInt();
    for (size_t steps = 0; steps <= kMostSteps; ++steps) {
      if (TakeScores(match, node->inputs[0], steps)) return true;
    }
    return false;
  }

  bool TakeWeights(Match& match, ValueId value, size_t most_steps) {
    if (match.Try([&] { return TakeSoftmax(match, value); })) return true;
    return most_steps > 0 && TakeStep(match, value, [&](const Step& step) {
             if (step.kind < Step::kFill || !TakeWeights(match, step.input, most_steps - 1)) {
               return false;
             }
             if (step.fills_where_true && match.Try([&] {
                   const Node* is_nan = match.Take(step.condition, {"isnan"});
                   return is_nan != nullptr && is_nan->inputs[0] == step.input;
                 })) {
               nan_test = step.condition;
             }
             after.push_back(step);
             return true;
           });
  }

  bool Take(Match& match, ValueId result) {
    return second.TakeUsing(match, result,
                            [&](ValueId left) { return TakeWeights(match, left, kMostSteps); });
  }

  // Weights may be set to 0 where they are NaN, or where the last step made the scores the lowest.
  // Either only changes a query that sees nothing.
  bool Guard(const Step& step, const Values& values, Scores& scores) const {
    if (step.other.Number(values) != 0.0) return false;
    scores.zero_if_blind = true;
    if (step.condition == nan_test) return true;
    const bool lowest = scores.fill == std::numeric_limits<float>::lowest();
    if (before.empty() || before.back().kind != Step::kFill ||
        values.at(step.result).shape() != scores.shape ||
        step.Seen(values).value() != scores.seen.value() ||
        !(lowest || (scores.fill == -INFINITY && !scores.bias))) {
      return false;
    }
    scores.fill = -INFINITY;
    return true;
  }

  Expr operator()(const Values& values) const {
    const Expr product = values.at(first.result);
    const Expr weights = values.at(second.left);
    const DType dtype = product.dtype();
    Scores scores = {.shape = product.shape()};
    double own_scale = 1;
    Exprs operands = {first.Left(q.Split(values, own_scale)),
                      first.Right(k.Split(values, own_scale)),
                      second.Right(values.at(second.right))};
    scores.Multiply(own_scale);
    for (const Expr x : operands) {
      if (!x || x.rank() < 2 || x.dtype() != dtype) return {};
    }
    for (const Step& step : before) {
      if (!KeepsMatrices(step, values, dtype) || !scores.Apply(step, values)) return {};
    }
    for (const Step& step : after) {
      if (!KeepsMatrices(step, values, dtype)) return {};
      if (step.kind == Step::kFill && !Guard(step, values, scores)) return {};
    }
    const Expr probabilities = values.at(softmax);
    if (!std::isnormal(static_cast<float>(scores.scale)) ||
        probabilities.Axis(axis) != probabilities.rank() - 1) {
      return {};
    }
    operands = {WithHeadsOf(scores.shape, operands[0], product),
                WithHeadsOf(scores.shape, SwapAxes(operands[1], -1, -2), product),
                WithHeadsOf(scores.shape, operands[2], weights), scores.bias, scores.seen};
    if (!operands[0] || !operands[1] || !operands[2]) return {};
    const Expr y = ops::Apply("written_attention", operands,
                              {{"scale", scores.scale},
                               {"fill", double{scores.fill}},
                               {"zero_if_blind", scores.zero_if_blind}});
    Shape shape = weights.shape();
    shape.back() = y.dim(-1);
    return second.Result(Cast(scores.shape == weights.shape() ? y : Reshape(y, shape), dtype));
  }
};

}  // namespace

Fusion MatchAttention(Match& match, ValueId result) {
  Attention attention;
  return attention.Take(match, result) ? Fusion(attention) : Fusion();
}

}  // namespace flatgrad::runtime
