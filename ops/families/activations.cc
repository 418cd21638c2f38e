// Activations made of pieces. Where two pieces meet, the slope is the one that PyTorch takes.
#include <algorithm>
#include <cmath>

#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluGamma = 1.0507009873554805;

Expr Expm1(Expr x) { return Apply("expm1", {x}); }
Expr Elu(Expr x, double alpha) { return Where(x > 0, x, alpha * Expm1(x)); }
Expr Leaky(Expr x, Term slope) { return Where(x > 0, x, x * slope); }
Expr Clamp(Expr x, double low, double high) { return Minimum(Maximum(x, low), high); }

Expr Celu(const Call& call) {
  const double alpha = call.Float("alpha");
  Require(alpha != 0, "alpha may not be 0");
  return Where(call[0] > 0, call[0], alpha * Expm1(call[0] / alpha));
}

Expr Prelu(Expr x, Expr slope) {
  if (BroadcastShapes(x.shape(), slope.shape()) != x.shape()) {
    Refuse("slope ", ToString(slope), " does not broadcast to x ", ToString(x),
           ". Shapes align from the right, so a slope for each channel of an image is [C,1,1].");
  }
  return Leaky(x, slope);
}

Expr Shrink(const Call& call) {
  const Expr x = ToFloats(call[0]);
  const double limit = call.Float("lambd");
  const double bias = call.Float("bias");
  const Expr y = Where(x < -limit, x + bias, Where(x > limit, x - bias, 0));
  return Cast(y, call[0].dtype());
}

// Operand `index`, or the attribute, or nothing.
Expr Bound(const Call& call, size_t index, absl::string_view name) {
  return call[index] || !call.Has(name) ? call[index] : Scalar(call[0], call.Float(name));
}

Expr Clip(const Call& call) {
  Expr y = call[0];
  if (const Expr low = Bound(call, 1, "min")) y = Maximum(y, low);
  if (const Expr high = Bound(call, 2, "max")) y = Minimum(y, high);
  return y;
}

// The upstream goes to whichever operand the result is, and to x first.
Exprs ClipBp(const Backward& b) {
  const Expr is_x = Equal(b.output(), b[0]);
  const Expr rest = Where(Or(is_x, IsNan(b[0])), 0, b.upstream());
  const Expr high = Bound(b, 2, "max");
  const Expr low = Bound(b, 1, "min");
  Exprs gradients = {Where(is_x, b.upstream(), 0), rest, rest};
  if (low && high) {
    gradients[1] = Where(b.output() < high, rest, 0);
    gradients[2] = Where(b.output() < high, 0, rest);
  }
  return gradients;
}

}  // namespace

void AddActivationsOps(OpRegistry& registry) {
  registry.Add({
      .name = "elu",
      .doc = "x where x > 0, else alpha * (exp(x) - 1). Its slope at 0 is alpha.",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .attrs = {{"alpha", 1.0}},
      .expand = [](const Call& call) { return Elu(call[0], call.Float("alpha")); },
      .reference = [](Numbers x) { return x[0] > 0 ? x[0] : std::expm1(x[0]); },
      .samples = {"[5,13]", "[3]{0,1000,-1000} alpha=2 kink -> [3]{0,1000,-2} <- [3]{2,1,0}"},
  });
  registry.Add({
      .name = "selu",
      .doc = "gamma * elu(x).",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .attrs = {{"alpha", kSeluAlpha}, {"gamma", kSeluGamma}},
      .expand =
          [](const Call& call) { return call.Float("gamma") * Elu(call[0], call.Float("alpha")); },
      .reference =
          [](Numbers x) { return kSeluGamma * (x[0] > 0 ? x[0] : kSeluAlpha * std::expm1(x[0])); },
      .samples = {"[5,13]", "[2]{0,1} alpha=2 gamma=3 kink -> [2]{0,3} <- [2]{6,3}"},
  });
  registry.Add({
      .name = "celu",
      .doc = "x where x > 0, else alpha * (exp(x / alpha) - 1).",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .attrs = {{"alpha", 1.0}},
      .expand = Celu,
      .samples = {"[5,13] alpha=0.5", "[2]{-2,3} alpha=2 -> [2]{-1.2642411176571153,3}"},
      .rejects = {{"[2] alpha=0", "may not be 0"}},
  });
  registry.Add({
      .name = "softplus",
      .doc = "log(1 + exp(x)), without overflow.",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .expand = [](Expr x) { return Relu(x) + Log1p(Exp(-Abs(x))); },
      .bp = [](const Backward& b) { return Exprs{Chain(b.upstream(), Sigmoid(b[0]))}; },
      .reference = [](Numbers x) { return x[0] > 40 ? x[0] : std::log1p(std::exp(x[0])); },
      .samples = {"[5,13]~-6..6",
                  "[3]{-1000,0,1000} -> [3]{0,0.6931471805599453,1000} <- [3]{0,0.5,1}"},
  });
  registry.Add({
      .name = "mish",
      .doc = "x * tanh(softplus(x)).",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .expand = [](Expr x) { return x * Tanh(Apply("softplus", {x})); },
      .reference = [](Numbers x) { return x[0] * std::tanh(std::log1p(std::exp(x[0]))); },
      .samples = {"[5,13]~-6..6", "[3]{-1000,0,1000} -> [3]{0,0,1000} <- [3]{0,0.6,1}"},
  });
  registry.Add({
      .name = "swish",
      .synonyms = {"silu"},
      .doc = "x * sigmoid(alpha * x).",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .attrs = {{"alpha", 1.0}},
      .expand =
          [](const Call& call) {
            const double alpha = call.Float("alpha");
            return call[0] * Sigmoid(alpha == 1 ? call[0] : alpha * call[0]);
          },
      .reference = [](Numbers x) { return x[0] / (1 + std::exp(-x[0])); },
      .samples = {"[5,13]~-6..6", "[1]{1} alpha=2 -> [1]{0.8807970779778823}"},
  });
  registry.Add({
      .name = "softsign",
      .doc = "x / (1 + |x|).",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .expand = [](Expr x) { return x / (1 + Abs(x)); },
      // The quotient rule would cancel for large x.
      .bp = [](const Backward& b) { return Exprs{Chain(b.upstream(), 1 / Square(1 + Abs(b[0])))}; },
      .reference = [](Numbers x) { return x[0] / (1 + std::fabs(x[0])); },
      .samples = {"[5,13]", "[2]{0,-3} kink -> [2]{0,-0.75} <- [2]{1,0.0625}"},
  });
  registry.Add({
      .name = "leaky_relu",
      .synonyms = {"lrelu", "leakyrelu"},
      .doc = "x where x > 0, else alpha * x. Its slope at 0 is alpha.",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .attrs = {{"alpha", 0.01}},
      .expand = [](const Call& call) { return Leaky(call[0], call.Float("alpha")); },
      .samples = {"[5,13]", "[3]{-2,0,2} alpha=0.5 kink -> [3]{-1,0,2} <- [3]{0.5,0.5,1}"},
  });
  registry.Add({
      .name = "prelu",
      .doc = "leaky_relu with a slope that is an operand, and broadcasts to x.",
      .inputs = {"x", Weight("slope")},
      .dtypes = kNumbers,
      .expand = Prelu,
      .samples = {"[2,3,5] [3,1]", "[3]{-2,0,2} [1]{3} kink -> [3]{-6,0,2} <- [3]{3,3,1} [1]{-2}"},
      .rejects = {{"[2,3,5] [3]", "[C,1,1]"}},
  });
  registry.Add({
      .name = "hardsigmoid",
      .synonyms = {"hard_sigmoid"},
      .doc = "alpha * x + beta, clipped to 0..1. Its slope at both corners is 0.",
      .kind = OpKind::kActivation,
      .flat = Flat::kNearZeroAndOne,
      .inputs = {"x"},
      .attrs = {{"alpha", 0.2}, {"beta", 0.5}},
      .expand =
          [](const Call& call) {
            return Clamp(call.Float("alpha") * call[0] + call.Float("beta"), 0, 1);
          },
      .bp =
          [](const Backward& b) {
            const Expr y = b.output();
            return Exprs{PassIfGreater(Minimum(y, 1 - y), 0, b.upstream() * b.Float("alpha"))};
          },
      .samples = {"[5,13]~-4..4",
                  "[4]{-2,1,2,3} alpha=0.25 kink -> [4]{0,0.75,1,1} <- [4]{0,0.25,0,0}"},
  });
  registry.Add({
      .name = "hardswish",
      .doc = "x * clip(x / 6 + 1 / 2, 0, 1). Its slope is 0 at -3 and 1 at 3.",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .expand = [](Expr x) { return x * (Clamp(x + 3, 0, 6) * (1.0 / 6)); },
      .bp =
          [](const Backward& b) {
            const Expr x = b[0];
            const Expr slope = Where(x <= -3, 0, Where(x >= 3, 1, MulAdd(x, 1.0 / 3, 0.5)));
            return Exprs{Chain(b.upstream(), slope)};
          },
      .reference = [](Numbers x) { return x[0] * std::clamp(x[0] / 6 + 0.5, 0.0, 1.0); },
      .samples = {"[5,13]~-5..5", "[3]{-3,0,3} kink -> [3]{0,0,3} <- [3]{0,0.5,1}"},
  });
  registry.Add({
      .name = "shrink",
      .doc = "x moved toward 0 by bias where |x| > lambd, and elsewhere 0, for NaN too. Its slope "
             "at the corners is 0.",
      .kind = OpKind::kActivation,
      .inputs = {"x"},
      .attrs = {{"lambd", 0.5}, {"bias", 0.0}},
      .dtypes = kNumbers,
      .expand = Shrink,
      .samples = {"[5,13] bias=0.5", "[2]{nan,1} kink -> [2]{0,1}",
                  "[4]{-5,-2,2,5} lambd=2 bias=1 kink -> [4]{-4,0,0,4} <- [4]{1,0,0,1}"},
  });
  registry.Add({
      .name = "clip",
      .synonyms = {"clipbyvalue"},
      .doc = "min(max(x, min), max), with bounds that are inputs, attributes or left out; NaN "
             "stays NaN. On a bound, x gets the whole gradient.",
      .kind = OpKind::kActivation,
      .flat = Flat::kAtZero,
      .inputs = {"x", Optional(Setting("min")), Optional(Setting("max"))},
      .attrs = {OptionalAttr("min", AttrType::kFloat), OptionalAttr("max", AttrType::kFloat)},
      .dtypes = kNumbers,
      .expand = Clip,
      .bp = ClipBp,
      .samples = {"[5,13] min=-1 max=0.5", "[5,13] []~-1..-0.5 []~0.5..1", "[5,13] _ []", "[2]",
                  "[5]{0,1,2,3,4} []{1} []{3} kink -> [5]{1,1,2,3,3} <- [5]{0,1,1,1,0} []{1} []{1}",
                  "[2]{0,5} []{3} []{1} -> [2]{1,1} <- [2]{0,0} []{0} []{2}"},
  });
}

}  // namespace flatgrad::ops
