// Patterns that reduce over the trailing axes and broadcast the result back: norms and softmax.
#include "runtime/transform/recognise/match.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;

// The first of the trailing axes that were reduced, with their dimensions kept, if no other was.
std::optional<int> FirstReducedAxis(Expr x, Expr reduced) {
  if (x.dtype() != kFloat32 || x.rank() == 0 || reduced.rank() != x.rank()) return std::nullopt;
  int axis = x.rank();
  while (axis > 0 && reduced.dim(axis - 1) == 1) --axis;
  const bool others_stay =
      axis < x.rank() && IntSpan(x.shape()).first(axis) == IntSpan(reduced.shape()).first(axis);
  return others_stay ? std::optional(axis) : std::nullopt;
}

// d / sqrt(mean(d^2) + epsilon) * scale + bias, where d is x, or x less its mean.
struct Norm {
  ValueId x = kNoValue;
  ValueId mean = kNoValue;
  ValueId variance = kNoValue;
  double epsilon = 0;
  ValueId scale = kNoValue;
  ValueId bias = kNoValue;

  static bool TakeSquare(Match& match, ValueId value, ValueId d) {
    if (const Node* square = match.Take(value, {"square"})) return square->inputs[0] == d;
    if (const Node* product = match.Take(value, {"multiply"}, 2)) {
      return product->inputs == ValueIds{d, d};
    }
    const Node* power = match.Take(value, {"pow", "raise"}, 2);
    return power != nullptr && power->inputs[0] == d && match.Number(power->inputs[1]) == 2.0;
  }

  // `root` takes the square root, or its inverse.
  bool TakeRoot(Match& match, ValueId value, absl::string_view root, ValueId d) {
    const Node* node = match.Take(value, {root});
    return node != nullptr &&
           match.TakeEitherWay(node->inputs[0], "add", [&](ValueId left, ValueId right) {
             const Node* average = match.Take(left, {"reduce_mean"});
             if (average == nullptr || !match.Number(right)) return false;
             variance = left;
             epsilon = match.Number(right).value_or(0);
             return TakeSquare(match, average->inputs[0], d);
           });
  }

  bool TakeInverseRoot(Match& match, ValueId value, ValueId d) {
    if (const Node* inverse = match.Take(value, {"reciprocal"})) {
      return TakeRoot(match, inverse->inputs[0], "sqrt", d);
    }
    if (const Node* inverse = match.Take(value, {"divide"}, 2)) {
      return match.Number(inverse->inputs[0]) == 1.0 &&
             TakeRoot(match, inverse->inputs[1], "sqrt", d);
    }
    return TakeRoot(match, value, "rsqrt", d);
  }

  bool TakeNormalized(Match& match, ValueId value) {
    const bool divides = match.Try([&] {
      const Node* quotient = match.Take(value, {"divide"}, 2);
      return quotient != nullptr &&
             TakeRoot(match, quotient->inputs[1], "sqrt", x = quotient->inputs[0]);
    });
    if (!divides && !match.TakeEitherWay(value, "multiply", [&](ValueId d, ValueId inverse) {
          return TakeInverseRoot(match, inverse, x = d);
        })) {
      return false;
    }
    match.Try([&] {
      const Node* centred = match.Take(x, {"subtract"}, 2);
      const Node* average =
          centred != nullptr ? match.Take(centred->inputs[1], {"reduce_mean"}) : nullptr;
      if (average == nullptr || average->inputs[0] != centred->inputs[0]) return false;
      x = centred->inputs[0];
      mean = centred->inputs[1];
      return true;
    });
    return true;
  }

  bool TakeScaled(Match& match, ValueId value) {
    return match.TakeEitherWay(value, "multiply", [&](ValueId left, ValueId right) {
      if (!TakeNormalized(match, left)) return false;
      scale = right;
      return true;
    });
  }

  bool Take(Match& match, ValueId result) {
    const auto shifted = [&](ValueId left, ValueId right) {
      if (!TakeScaled(match, left)) return false;
      bias = right;
      return true;
    };
    return match.TakeEitherWay(result, "add", shifted) || TakeScaled(match, result) ||
           TakeNormalized(match, result);
  }

  Expr operator()(const Values& values) const {
    const Expr input = values.at(x);
    const std::optional<int> axis = FirstReducedAxis(input, values.at(variance));
    if (!axis || (mean != kNoValue && values.at(mean).shape() != values.at(variance).shape())) {
      return {};
    }
    // A scale or bias that differs from row to row is applied afterwards.
    const IntSpan row = IntSpan(input.shape()).subspan(*axis);
    const auto within = [&](ValueId value) {
      const bool fits =
          value != kNoValue && values.at(value).dtype() == kFloat32 &&
          BroadcastShapes(values.at(value).shape(), row) == Shape(row.begin(), row.end());
      return fits ? values.at(value) : Expr();
    };
    const Expr inner_scale = within(scale);
    const Expr inner_bias = inner_scale && mean != kNoValue ? within(bias) : Expr();
    const Attrs attrs = {{"axis", *axis}, {"epsilon", epsilon}};
    Expr y = mean != kNoValue ? ops::Apply("layer_norm", {input, inner_scale, inner_bias}, attrs)
                              : ops::Apply("rms_norm", {input, inner_scale}, attrs);
    if (scale != kNoValue && !inner_scale) y = y * values.at(scale);
    return bias != kNoValue && !inner_bias ? y + values.at(bias) : y;
  }
};

}  // namespace

Fusion MatchNorm(Match& match, ValueId result) {
  Norm norm;
  return norm.Take(match, result) ? Fusion(norm) : Fusion();
}

// e / sum(e), for e = exp(x - max(x)).
Fusion MatchSoftmax(Match& match, ValueId result) {
  const Node* quotient = match.Take(result, {"divide"}, 2);
  if (quotient == nullptr) return {};
  const Node* power = match.Take(quotient->inputs[0], {"exp"});
  const Node* sum = match.Take(quotient->inputs[1], {"reduce_sum"});
  if (power == nullptr || sum == nullptr || sum->inputs[0] != quotient->inputs[0]) return {};
  const Node* shifted = match.Take(power->inputs[0], {"subtract"}, 2);
  if (shifted == nullptr) return {};
  const ValueId x = shifted->inputs[0];
  const Node* stop = match.Take(shifted->inputs[1], {"stop_gradient"});
  const Node* max =
      match.Take(stop != nullptr ? stop->inputs[0] : shifted->inputs[1], {"reduce_max"});
  if (max == nullptr || max->inputs[0] != x) return {};
  return [x, largest = max->outputs[0], total = sum->outputs[0]](const Values& values) {
    const std::optional<int> axis = FirstReducedAxis(values.at(x), values.at(total));
    if (!axis || values.at(largest).shape() != values.at(total).shape()) return Expr();
    return ops::Apply("softmax", {values.at(x)}, {{"axis", *axis}, {"through_last", true}});
  };
}

}  // namespace flatgrad::runtime
