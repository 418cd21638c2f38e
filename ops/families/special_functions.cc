// The gamma function and its relatives. The partner of each is the same primitive, differentiated
// once more.
#include <cmath>
#include <numeric>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/special.h"

namespace flatgrad::ops {
namespace {

using primitives::Special;
using primitives::SpecialFunction;

Expr Evaluate(const Special& special, ExprSpan operands) {
  Expr all = operands[0];
  for (const Expr x : operands.subspan(1)) all = all + x;  // Only for its shape.
  if (all.size() == 0) return all;
  Exprs stretched;
  for (const Expr x : operands) stretched.push_back(BroadcastTo(x, all.shape()));
  return Emit(special, stretched)[0];
}

Expr Polygamma(Expr n, Expr x) {
  return Evaluate({SpecialFunction::kPolygamma}, {Cast(n, x.dtype()), x});
}

Exprs PolygammaBp(const Backward& b) {
  const Expr next = Cast(b[0], b[1].dtype()) + 1;
  return {Expr(), Chain(b.upstream(), Apply("polygamma", {next, b[1]}))};
}

Expr Derivative(SpecialFunction function, IntSpan orders, ExprSpan operands) {
  Require(std::reduce(orders.begin(), orders.end()) <= Special::kMaxOrder,
          "its derivatives are known only up to order ", Special::kMaxOrder);
  return Apply(
      "special_derivative", operands,
      {{"function", static_cast<int>(function)}, {"orders", Ints(orders.begin(), orders.end())}});
}

template <SpecialFunction kFunction>
Expr Function(const Call& call) {
  return Derivative(kFunction, Ints(call.inputs().size(), 0), call.inputs());
}

// By q, zeta(x, q) has the slope -x zeta(x + 1, q), which is differentiated by x as a product.
Exprs DerivativeBp(const Backward& b) {
  const auto function = static_cast<SpecialFunction>(b.Int("function"));
  Exprs gradients;
  for (size_t index = 0; index < b.inputs().size(); ++index) {
    Ints orders = b.IntList("orders");
    Expr slope;
    if (function == SpecialFunction::kZeta && index == 1) {
      const Exprs next = {b[0] + 1, b[1]};
      slope = -b[0] * Derivative(function, orders, next);
      const auto times = static_cast<double>(orders[0]--);
      if (times > 0) slope = slope - times * Derivative(function, orders, next);
    } else {
      ++orders[index];
      slope = Derivative(function, orders, b.inputs());
    }
    gradients.push_back(Chain(b.upstream(), slope));
  }
  return gradients;
}

}  // namespace

void AddSpecialFunctionsOps(OpRegistry& registry) {
  registry.Add({
      .name = "special_derivative",
      .doc = "A function of several operands, or a derivative of it; see primitives::Special.",
      .inputs = {Many("x")},
      .attrs = {RequiredAttr("function", AttrType::kInt), RequiredAttr("orders", AttrType::kInts)},
      .internal = true,
      .expand =
          [](const Call& call) {
            return Evaluate(
                {static_cast<SpecialFunction>(call.Int("function")), call.IntList("orders")},
                call.inputs());
          },
      .bp = DerivativeBp,
  });
  registry.Add({
      .name = "lgamma",
      .doc =
          "The logarithm of the gamma function's absolute value. It is inf at 0, -1, -2 and so on.",
      .inputs = {"x"},
      .expand = [](Expr x) { return Evaluate({SpecialFunction::kLogGamma}, {x}); },
      .bp = [](const Backward& b) { return Exprs{Chain(b.upstream(), Apply("digamma", {b[0]}))}; },
      .samples = {"[3]{5,0.5,-0.5} -> [3]{3.1780538,0.5723649,1.2655121}", "[2,9]~0.1..20",
                  "[2]{0,-3} kink -> [2]{inf,inf}"},
  });
  registry.Add({
      .name = "digamma",
      .doc = "The derivative of lgamma.",
      .inputs = {"x"},
      .expand =
          [](Expr x) {
            return Apply("polygamma", {Scalar(x, 0), x});
          },
      .samples = {"[3]{1,20,-0.5} -> [3]{-0.5772157,2.970524,0.03648997}", "[2]{-2.25,-0.75}"},
  });
  registry.Add({
      .name = "polygamma",
      .doc = "The nth derivative of digamma, for a whole n from 0 on, which broadcasts against x "
             "and has no gradient.",
      .inputs = {Setting(Untyped("n")), "x"},
      .expand = Polygamma,
      .bp = PolygammaBp,
      .samples = {"int32[2]{1,2} []{1} -> [2]{1.6449341,-2.4041138}", "int64[3,1]~0..4 [5]~1..9"},
  });
  registry.Add({
      .name = "zeta",
      .doc = "Hurwitz's sum of (q + i)^-x over all whole i from 0, for x > 1 and q > 0. Like the "
             "next three, it broadcasts, is NaN outside its domain, and has four orders of "
             "derivatives by every operand.",
      .inputs = {"x", "q"},
      .expand = Function<SpecialFunction::kZeta>,
      .samples = {"[2]{2,4} [2]{1,2} -> [2]{1.6449341,0.08232323}", "[3,1]~1.5..6 [4]~1..20"},
  });
  registry.Add({
      .name = "igamma",
      .doc = "The regularised lower incomplete gamma function, for a > 0 and x >= 0.",
      .inputs = {"a", "x"},
      .expand = Function<SpecialFunction::kLowerGamma>,
      .samples = {"[2]{1,2} [2]{1,5} -> [2]{0.6321206,0.9595723}", "[3,1]~0.5..6 [4]~0.5..9",
                  "[]{2} [2]{0,inf} kink -> [2]{0,1} <- []{0} [2]{0,0}"},
  });
  registry.Add({
      .name = "igammac",
      .doc = "1 - igamma(a, x), accurate in its tail.",
      .inputs = {"a", "x"},
      .expand = Function<SpecialFunction::kUpperGamma>,
      .samples = {"[2]{1,2} [2]{1,5} -> [2]{0.3678794,0.04042768}",
                  "[]{16384} []{16512} -> []{0.1586528}"},
  });
  registry.Add({
      .name = "betainc",
      .doc = "The regularised incomplete beta function, for a, b > 0 and x from 0 to 1.",
      .inputs = {"a", "b", "x"},
      .expand = Function<SpecialFunction::kBeta>,
      .samples = {"[]{2} []{3} [2]{0.25,0.5} -> [2]{0.2617188,0.6875}",
                  "[3,1]~0.5..6 [4]~0.5..9 [4]~0.1..0.9",
                  "[]{1} []{2} [2]{0,1} kink -> [2]{0,1} <- []{0} []{0} [2]{2,0}"},
  });
}

}  // namespace flatgrad::ops
