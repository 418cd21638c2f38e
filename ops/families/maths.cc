// Element-wise functions of one operand.
#include <cmath>
#include <numbers>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/language/tracer.h"

namespace flatgrad::ops {
namespace {

using enum ElementOp;

// y = f(x), whose partner is upstream * slope(x, y). With no slope, the gradient is 0.
struct Function {
  const char* name;
  const char* doc;
  Expr (*expand)(const Call&);
  Expr (*slope)(Expr x, Expr y);
  double (*reference)(Numbers);
  const char* sample = "[3,7]";
  DTypes dtypes = kFloats;
  // The slope has a further factor y. It is applied to the upstream first, since the whole slope is
  // a power of y that may be out of range where the gradient is not.
  bool times_y = false;
  Port operand = "x";
};

void AddFunction(OpRegistry& registry, const Function& function) {
  registry.Add({
      .name = function.name,
      .doc = function.doc,
      .inputs = {function.operand},
      .dtypes = function.dtypes,
      .moves_data = function.slope == nullptr,  // Stepped does the widening.
      .expand = function.expand,
      .bp =
          [function](const Backward& b) {
            if (function.slope == nullptr) return Exprs{};
            const Expr upstream = function.times_y ? Chain(b.upstream(), b.output()) : b.upstream();
            return Exprs{Chain(upstream, function.slope(b[0], b.output()))};
          },
      .reference = function.reference,
      .samples = {function.sample, "[0]"},
  });
}

// Rounding leaves integers as they are. A 16-bit float counts as it is stored: the floor of what is
// shown as 1 may not be 0.
template <ElementOp kOp>
Expr Stepped(const Call& call) {
  const Expr x = call[0];
  if (kOp != kSign && !IsFloat(x.dtype())) return x;
  return Cast(EmitElement(kOp, {call.tracer().AsStored(x)}), x.dtype());
}

Expr Truncate(const Call& call) { return Where(call[0] < 0, Stepped<kCeil>(call), Floor(call[0])); }
Expr ErfSlope(Expr x, Expr /*y*/) { return 2 * std::numbers::inv_sqrtpi * Exp(-Square(x)); }
Expr OneMinusSquare(Expr x) { return (1 - x) * (1 + x); }  // Exact near 1, unlike 1 - x * x.

// Past 1e9 the 1 is lost beside the square even in float64, and further on the square overflows.
Expr AsinhSlope(Expr x, Expr /*y*/) { return 1 / Where(Abs(x) > 1e9, Abs(x), Sqrt(Square(x) + 1)); }

constexpr const char* kPositive = "[3,7]~0.2..5";
constexpr const char* kInsideOne = "[3,7]~-0.9..0.9";

constexpr Function kFunctions[] = {
    {"abs", "|x|, with gradient 0 at 0.", Elementwise<kAbs>, [](Expr x, Expr) { return Sign(x); },
     [](Numbers x) { return std::fabs(x[0]); }, "[3,7]", kNumbers},
    {"sign", "-1, 0 or 1, and NaN for NaN. Its gradient is 0.", Stepped<kSign>, nullptr,
     [](Numbers x) { return x[0] == 0 ? 0 : std::copysign(1.0, x[0]); }, "[3,7]", kNumbers},
    {"floor", "Rounds down. Its gradient is 0.", Stepped<kFloor>, nullptr,
     [](Numbers x) { return std::floor(x[0]); }, "[3,7]", kNumbers, /*times_y=*/false,
     Setting("x")},
    {"ceil", "Rounds up. Its gradient is 0.", Stepped<kCeil>, nullptr,
     [](Numbers x) { return std::ceil(x[0]); }, "[3,7]", kNumbers, /*times_y=*/false, Setting("x")},
    {"round", "Rounds to the nearest, ties to even. Its gradient is 0.", Stepped<kRound>, nullptr,
     [](Numbers x) { return std::nearbyint(x[0]); }, "[3,7]", kNumbers},
    {"trunc", "Rounds toward zero. Its gradient is 0.", Truncate, nullptr,
     [](Numbers x) { return std::trunc(x[0]); }, "[3,7]", kNumbers},
    {"square", "x * x.", [](const Call& call) { return call[0] * call[0]; },
     [](Expr x, Expr) { return 2 * x; }, [](Numbers x) { return x[0] * x[0]; }, "[3,7]", kNumbers},
    {"reciprocal", "1 / x.", [](const Call& call) { return 1 / call[0]; },
     [](Expr, Expr y) { return -y; }, [](Numbers x) { return 1 / x[0]; }, kPositive, kFloats,
     /*times_y=*/true},
    {"sqrt", "The square root. Its slope at 0 is infinite.", Elementwise<kSqrt>,
     [](Expr, Expr y) { return 0.5 / y; }, [](Numbers x) { return std::sqrt(x[0]); }, kPositive},
    {"rsqrt", "1 / sqrt(x).", [](const Call& call) { return 1 / Sqrt(call[0]); },
     [](Expr, Expr y) { return -0.5 * Square(y); }, [](Numbers x) { return 1 / std::sqrt(x[0]); },
     kPositive, kFloats, /*times_y=*/true},
    {"exp", "e to the power x.", Elementwise<kExp>, [](Expr, Expr y) { return y; },
     [](Numbers x) { return std::exp(x[0]); }},
    {"expm1", "exp(x) - 1, accurate near 0.", Elementwise<kExpm1>,
     [](Expr x, Expr) { return Exp(x); }, [](Numbers x) { return std::expm1(x[0]); }},
    {"log", "The natural logarithm.", Elementwise<kLog>, [](Expr x, Expr) { return 1 / x; },
     [](Numbers x) { return std::log(x[0]); }, kPositive},
    {"log1p", "log(1 + x), accurate near 0.", Elementwise<kLog1p>,
     [](Expr x, Expr) { return 1 / (1 + x); }, [](Numbers x) { return std::log1p(x[0]); },
     kPositive},
    {"erf", "The error function.", Elementwise<kErf>, ErfSlope,
     [](Numbers x) { return std::erf(x[0]); }},
    {"erfc", "1 - erf(x), accurate for large x.", Elementwise<kErfc>,
     [](Expr x, Expr y) { return -ErfSlope(x, y); }, [](Numbers x) { return std::erfc(x[0]); }},
    {"sin", "The sine.", Elementwise<kSin>, [](Expr x, Expr) { return Apply("cos", {x}); },
     [](Numbers x) { return std::sin(x[0]); }},
    {"cos", "The cosine.", Elementwise<kCos>, [](Expr x, Expr) { return -Apply("sin", {x}); },
     [](Numbers x) { return std::cos(x[0]); }},
    {"tan", "The tangent.", Elementwise<kTan>, [](Expr, Expr y) { return 1 + Square(y); },
     [](Numbers x) { return std::tan(x[0]); }, kInsideOne},
    {"asin", "The inverse sine.", Elementwise<kAsin>,
     [](Expr x, Expr) { return 1 / Sqrt(OneMinusSquare(x)); },
     [](Numbers x) { return std::asin(x[0]); }, kInsideOne},
    {"acos", "The inverse cosine.", Elementwise<kAcos>,
     [](Expr x, Expr) { return -1 / Sqrt(OneMinusSquare(x)); },
     [](Numbers x) { return std::acos(x[0]); }, kInsideOne},
    {"atan", "The inverse tangent.", Elementwise<kAtan>,
     [](Expr x, Expr) { return 1 / (1 + Square(x)); }, [](Numbers x) { return std::atan(x[0]); }},
    {"sinh", "The hyperbolic sine.", Elementwise<kSinh>,
     [](Expr x, Expr) { return Apply("cosh", {x}); }, [](Numbers x) { return std::sinh(x[0]); }},
    {"cosh", "The hyperbolic cosine.", Elementwise<kCosh>,
     [](Expr x, Expr) { return Apply("sinh", {x}); }, [](Numbers x) { return std::cosh(x[0]); }},
    {"asinh", "The inverse hyperbolic sine.", Elementwise<kAsinh>, AsinhSlope,
     [](Numbers x) { return std::asinh(x[0]); }},
    {"acosh", "The inverse hyperbolic cosine.", Elementwise<kAcosh>,
     [](Expr x, Expr) { return 1 / (Sqrt(x - 1) * Sqrt(x + 1)); },
     [](Numbers x) { return std::acosh(x[0]); }, "[3,7]~1.2..5"},
    {"atanh", "The inverse hyperbolic tangent.", Elementwise<kAtanh>,
     [](Expr x, Expr) { return 1 / OneMinusSquare(x); }, [](Numbers x) { return std::atanh(x[0]); },
     kInsideOne},
};

}  // namespace

void AddMathsOps(OpRegistry& registry) {
  registry.Add({
      .name = "neg",
      .doc = "-x.",
      .kind = OpKind::kSum,
      .inputs = {"x"},
      .dtypes = kNumbers,
      .expand = Elementwise<kNeg>,
      .bp = [](const Backward& b) { return Exprs{-b.upstream()}; },
      .reference = [](Numbers x) { return -x[0]; },
      .samples = {"[3,7]", "[]"},
  });
  for (const Function& function : kFunctions) AddFunction(registry, function);
}

}  // namespace flatgrad::ops
