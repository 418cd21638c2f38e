// The smooth activations that have vector primitives, and the fused forms of their partners.
#include <cmath>
#include <numbers>

#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

using enum ElementOp;

Expr Gelu(const Call& call) {
  const Expr x = call[0];
  if (call.Choice("approximate", {"none", "tanh"}) == 0) {
    return 0.5 * x * Apply("erfc", {x * (-1 / std::numbers::sqrt2)});
  }
  // (1 + tanh(u)) / 2 is sigmoid(2u), which stays accurate far below zero.
  const double twice_scale = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * Sigmoid(x * MulAdd(Square(x), 0.044715 * twice_scale, twice_scale));
}

// From x, since y (1 - y) is 0 as soon as y rounds to 1.
Expr SigmoidSlope(Expr x) { return Sigmoid(x) * Sigmoid(-x); }

template <ElementOp kOp>
Exprs FusedChain(const Backward& b) {
  return {EmitElement(kOp, {b.upstream(), b[0]})};
}

bool IsExact(const Call& call) { return call.String("approximate") == "none"; }

}  // namespace

void AddSigmoidsOps(OpRegistry& registry) {
  registry.Add({
      .name = "tanh",
      .doc = "The hyperbolic tangent.",
      .kind = OpKind::kActivation,
      .flat = Flat::kNearMinusOneAndOne,
      .inputs = {"x"},
      .expand = Elementwise<kTanh>,
      .bp =
          [](const Backward& b) { return Exprs{Chain(b.upstream(), 4 * SigmoidSlope(2 * b[0]))}; },
      .fast_bp = FusedChain<kChainTanh>,
      .reference = [](Numbers x) { return std::tanh(x[0]); },
      .samples = {"[5,13]~-4..4", "[]"},
  });
  registry.Add({
      .name = "sigmoid",
      .doc = "1 / (1 + exp(-x)).",
      .kind = OpKind::kActivation,
      .flat = Flat::kNearZeroAndOne,
      .inputs = {"x"},
      .expand = Elementwise<kSigmoid>,
      .bp = [](const Backward& b) { return Exprs{Chain(b.upstream(), SigmoidSlope(b[0]))}; },
      .fast_bp = FusedChain<kChainSigmoid>,
      .reference = [](Numbers x) { return 1 / (1 + std::exp(-x[0])); },
      .samples = {"[5,13]~-6..6", "[2]{-1000,1000} -> [2]{0,1} <- [2]{0,0}"},
  });
  registry.Add({
      .name = "gelu",
      .doc = "x times the normal distribution function of x, or its approximation by \"tanh\".",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .attrs = {{"approximate", "none"}},
      .expand = Gelu,
      .fast = [](const Call& call) { return IsExact(call) ? Elementwise<kGelu>(call) : Expr(); },
      .fast_bp =
          [](const Backward& b) {
            return IsExact(b) ? Exprs{Chain(b.upstream(), Elementwise<kGeluSlope>(b))} : Exprs{};
          },
      .samples =
          {"[5,13]~-5..5", "[2]{1,-2} -> [2]{0.8413447460685429,-0.04550026389635842}",
           R"([2]{1,-2} approximate="tanh" -> [2]{0.8411919906082768,-0.04540230591222494})"},
  });
}

}  // namespace flatgrad::ops
