// x (1 + erf(x / sqrt 2)) / 2 and x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, with their
// factors in any order.
#include <cmath>
#include <numbers>

#include "runtime/transform/recognise/match.h"

namespace flatgrad::runtime {
namespace {

constexpr int kMaxProductDepth = 3;
constexpr double kFloatRounding = 2e-7;

// A number times some values.
struct Product {
  double number = 1;
  ValueIds factors;

  Product(Match& match, ValueId value) { Take(match, value, 0); }

  bool Is(double wanted, const ValueIds& wanted_factors) const {
    return std::fabs(number / wanted - 1) < kFloatRounding && factors == wanted_factors;
  }

 private:
  void Take(Match& match, ValueId value, int depth) {
    if (const std::optional<double> known = match.Number(value)) {
      number *= *known;
    } else if (depth > kMaxProductDepth ||
               !match.Try([&] { return TakeNode(match, value, depth); })) {
      factors.push_back(value);
    }
  }

  bool TakeNode(Match& match, ValueId value, int depth) {
    const auto take = [&](Walk::Ops names) {
      return depth == 0 ? match.Take(value, names, 2) : match.TakeUnshared(value, names, 2);
    };
    if (const Node* product = take({"multiply"})) {
      Take(match, product->inputs[0], depth + 1);
      Take(match, product->inputs[1], depth + 1);
    } else if (const Node* quotient = take({"divide"})) {
      const std::optional<double> divisor = match.Number(quotient->inputs[1]);
      if (!divisor) return false;
      number /= *divisor;
      Take(match, quotient->inputs[0], depth + 1);
    } else {
      const Node* power = take({"pow", "raise"});
      if (power == nullptr || match.Number(power->inputs[1]) != 3.0) return false;
      factors.insert(factors.end(), 3, power->inputs[0]);
    }
    return true;
  }
};

bool TakeErf(Match& match, ValueId value, ValueId x) {
  const Node* erf = match.Take(value, {"erf"});
  return erf != nullptr && Product(match, erf->inputs[0]).Is(1 / std::numbers::sqrt2, {x});
}

bool TakeTanh(Match& match, ValueId value, ValueId x) {
  const Node* tanh = match.Take(value, {"tanh"});
  if (tanh == nullptr) return false;
  const Product inner(match, tanh->inputs[0]);
  return !inner.factors.empty() &&
         inner.Is(std::numbers::sqrt2 * std::numbers::inv_sqrtpi, {inner.factors[0]}) &&
         match.TakeEitherWay(inner.factors[0], "add", [&](ValueId linear, ValueId cubic) {
           return linear == x && Product(match, cubic).Is(0.044715, {x, x, x});
         });
}

}  // namespace

Fusion MatchGelu(Match& match, ValueId result) {
  const Product whole(match, result);
  if (whole.number != 0.5 || whole.factors.size() != 2) return {};
  for (const int side : {0, 1}) {
    const ValueId x = whole.factors[side];
    bool exact = false;
    if (!match.TakeEitherWay(whole.factors[1 - side], "add", [&](ValueId one, ValueId curve) {
          return match.Number(one) == 1.0 &&
                 ((exact = match.Try([&] { return TakeErf(match, curve, x); })) ||
                  TakeTanh(match, curve, x));
        })) {
      continue;
    }
    return [x, exact](const Values& values) {
      if (values.at(x).dtype() != kFloat32) return ops::Expr();
      return ops::Apply("gelu", {values.at(x)}, {{"approximate", exact ? "none" : "tanh"}});
    };
  }
  return {};
}

}  // namespace flatgrad::runtime
