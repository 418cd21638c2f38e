// Element-wise arithmetic on operands that broadcast.
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

using enum ElementOp;

// Nothing broadcasts; a scalar y still gets a true dy; both stretch, and 67 leaves a vector's tail;
// the output is empty, so dy is all zeros.
ForTests<const char*> BroadcastSamples() {
  return {"[2,3] [2,3]", "[2,3] []", "[4,1] [67]", "[0,3] [3]"};
}

ForTests<const char*> DivisorSamples() {
  return {"[2,3]~-9..9 [2,3]~1..4", "[2,3]~-9..9 []~-4..-1", "[4,1]~-9..9 [19]~1..4",
          "[0,3] [3]~1..2"};
}

Exprs SumBp(const Backward& b) { return {b.upstream(), b.upstream()}; }
Exprs DifferenceBp(const Backward& b) { return {b.upstream(), -b.upstream()}; }

// The last gradient is that of muladd's third operand.
Exprs ProductBp(const Backward& b) {
  return {Chain(b.upstream(), b[1]), Chain(b.upstream(), b[0]), b.upstream()};
}

// Small whole powers are products, which are faster and give the same special values.
Expr Power(Expr x, Expr y) {
  const double power = y.Uniform().value_or(0);
  const std::optional<Shape> shape = BroadcastShapes(x.shape(), y.shape());
  if (!shape || (power != 1 && power != 2 && power != 3)) return EmitElement(kPow, {x, y});
  return BroadcastTo(power == 1 ? x : power == 2 ? x * x : x * x * x, *shape);
}

Exprs PowerBp(const Backward& b) {
  const Expr x = b[0];
  const Expr y = b[1];
  const Expr at_zero = Equal(x, 0);
  // x^0 is flat everywhere and 0^y is flat for y >= 0, though the formulas give 0 * infinity.
  const Expr slope_x = y.Uniform().value_or(0) != 0
                           ? y * Pow(x, y - 1)
                           : Where(And(at_zero, Equal(y, 0)), 0, y * Pow(x, y - 1));
  const Expr slope_y = Where(And(at_zero, y >= 0), 0, b.output() * Log(x));
  return {Chain(b.upstream(), slope_x), Chain(b.upstream(), slope_y)};
}

// (x, -y) over the squared radius, in units of the larger one so that no square overflows.
Exprs AngleBp(const Backward& b) {
  const Expr unit = StopGradient(Maximum(Abs(b[0]), Abs(b[1])));
  const Expr y = b[0] / unit;
  const Expr x = b[1] / unit;
  const Expr divisor = (Square(x) + Square(y)) * unit;
  const Expr upstream = Where(Equal(unit, 0), 0, b.upstream());
  return {Chain(upstream, x / divisor), Chain(upstream, -y / divisor)};
}

// The upstream where x beats y, and half of it at a tie. A NaN passes it to both.
Expr ShareOfWinner(Expr x, Expr y, Expr upstream) {
  return Where(x < y, 0, Where(Equal(x, y), upstream * 0.5, upstream));
}

Expr FusedShareOfWinner(Expr x, Expr y, Expr upstream) {
  return EmitElement(kShareOfWinner, {x, y, upstream});
}

template <auto kShare>
Exprs MaximumBp(const Backward& b) {
  return {kShare(b[0], b[1], b.upstream()), kShare(b[1], b[0], b.upstream())};
}

template <auto kShare>
Exprs MinimumBp(const Backward& b) {
  return {kShare(b[1], b[0], b.upstream()), kShare(b[0], b[1], b.upstream())};
}

}  // namespace

void AddArithmeticOps(OpRegistry& registry) {
  registry.Add({
      .name = "add",
      .doc = "x + y.",
      .kind = OpKind::kSum,
      .inputs = {"x", "y"},
      .dtypes = kNumbers,
      .expand = Elementwise<kAdd>,
      .bp = SumBp,
      .reference = [](Numbers x) { return x[0] + x[1]; },
      .samples = BroadcastSamples(),
      .rejects = {{"[32,10] [32]", "reshape [32] to [32,1]"}, {"[2]", "takes 2 inputs"}},
  });
  registry.Add({
      .name = "subtract",
      .synonyms = {"sub", "Sub"},
      .doc = "x - y.",
      .kind = OpKind::kSum,
      .inputs = {"x", "y"},
      .dtypes = kNumbers,
      .expand = Elementwise<kSubtract>,
      .bp = DifferenceBp,
      .reference = [](Numbers x) { return x[0] - x[1]; },
      .samples = BroadcastSamples(),
  });
  registry.Add({
      .name = "multiply",
      .synonyms = {"mul"},
      .doc = "x * y.",
      .inputs = {"x", "y"},
      .dtypes = kNumbers,
      .expand = Elementwise<kMultiply>,
      .bp = ProductBp,
      .reference = [](Numbers x) { return x[0] * x[1]; },
      .samples = BroadcastSamples(),
  });
  registry.Add({
      .name = "muladd",
      .doc = "x * y + z, rounded once where the CPU can.",
      .inputs = {"x", "y", "z"},
      .dtypes = kNumbers,
      .expand =
          [](Expr x, Expr y, Expr z) {
            return IsFloat(x.dtype()) ? EmitElement(kMulAdd, {x, y, z}) : x * y + z;
          },
      .bp = ProductBp,
      .reference = [](Numbers x) { return x[0] * x[1] + x[2]; },
      .samples = {"[2,3] [3] [2,1]"},
  });
  registry.Add({
      .name = "chain",
      .doc = "upstream * slope, but 0 where upstream is 0, even if the slope is infinite or NaN. "
             "Its own derivatives are those of the plain product.",
      .inputs = {"upstream", "slope"},
      .expand = Elementwise<kChain>,
      .bp = ProductBp,
      .samples = {"[2]{0,2} [2]{3,4} -> [2]{0,8} <- [2]{3,4} [2]{0,2}",
                  "[3]{0,0,1} [3]{inf,nan,inf} kink -> [3]{0,0,inf}", "[4,1] [9]"},
  });
  registry.Add({
      .name = "squaredsubtract",
      .synonyms = {"squareddifference"},
      .doc = "(x - y)^2.",
      .inputs = {"x", "y"},
      .dtypes = kNumbers,
      .expand = Elementwise<kSquaredDifference>,
      .bp =
          [](const Backward& b) {
            const Expr dx = Chain(b.upstream(), /*slope=*/2 * (b[0] - b[1]));
            return Exprs{dx, -dx};
          },
      .reference = [](Numbers x) { return (x[0] - x[1]) * (x[0] - x[1]); },
      .samples = BroadcastSamples(),
      .rejects = {{"[32,10] [32]", "cannot broadcast"}},
  });
  registry.Add({
      .name = "pow",
      .doc = "x to the power y. At x = 0, dx is 0 for y = 0 and dy is 0 for y >= 0.",
      .inputs = {"x", "y"},
      .dtypes = kNumbers,
      .expand = Power,
      .bp = PowerBp,
      .reference = [](Numbers x) { return std::pow(x[0], x[1]); },
      .samples = {"[2,3]~1..3 [3]~0..3",
                  "[3]{0,0,0} [3]{0,1,2} kink -> [3]{1,0,0} <- [3]{0,1,0} [3]{0,0,0}"},
  });
  registry.Add({
      .name = "divide",
      .synonyms = {"div"},
      .doc = "x / y. Integers truncate toward zero, and an integer y of 0 is an error.",
      .inputs = {"x", Number("y")},
      .dtypes = kNumbers,
      .expand = Elementwise<kDivide>,
      .bp =
          [](const Backward& b) {
            const Expr dx = Chain(b.upstream(), 1 / b[1]);
            return Exprs{dx, -Chain(dx, b.output())};  // x / y^2 alone may be out of range.
          },
      .reference = [](Numbers x) { return x[0] / x[1]; },
      .samples = DivisorSamples(),
      .rejects = {{"int32[2]{1,2} int32[2]{1,0}", "zero"}},
  });
  registry.Add({
      .name = "floordiv",
      .doc = "The quotient that goes with floormod, as NumPy's floor_divide. Its gradient is 0.",
      .inputs = {"x", Number("y")},
      .dtypes = kNumbers,
      .expand = Elementwise<kFloorDivide>,
      .bp = [](const Backward&) { return Exprs{}; },
      .reference = [](Numbers x) { return std::floor(x[0] / x[1]); },
      .samples = DivisorSamples(),
  });
  registry.Add({
      .name = "floormod",
      .doc = "The exact remainder of x / y with y's sign, as NumPy's mod. dy is -upstream times "
             "the quotient that the remainder goes with, which is 9 for 1.0 mod 0.1.",
      .inputs = {"x", Number("y")},
      .dtypes = kNumbers,
      .expand = Elementwise<kFloorMod>,
      .bp =
          [](const Backward& b) {
            return Exprs{b.upstream(), -Chain(b.upstream(), Apply("floordiv", b.inputs()))};
          },
      .reference = [](Numbers x) { return x[0] - x[1] * std::floor(x[0] / x[1]); },
      .samples = DivisorSamples(),
      .rejects = {{"[2] bool[2]{1,1}", "bool"}, {"int64[1]{1} int64[1]{0}", "zero"}},
  });
  registry.Add({
      .name = "truncatemod",
      .synonyms = {"fmod"},
      .doc = "The exact remainder of x / y with x's sign, as C's fmod.",
      .inputs = {"x", Number("y")},
      .dtypes = kNumbers,
      .expand = Elementwise<kTruncateMod>,
      .bp =
          [](const Backward& b) {
            const Expr quotient =
                Apply("floordiv", {Abs(b[0]), Abs(b[1])}) * Sign(b[0]) * Sign(b[1]);
            return Exprs{b.upstream(), -Chain(b.upstream(), quotient)};
          },
      .reference = [](Numbers x) { return std::fmod(x[0], x[1]); },
      .samples = DivisorSamples(),
  });
  registry.Add({
      .name = "atan2",
      .doc = "The angle of the point (x, y), from -pi to pi. Its gradient at the origin is 0.",
      .inputs = {"y", "x"},
      .expand = Elementwise<kAtan2>,
      .bp = AngleBp,
      .reference = [](Numbers x) { return std::atan2(x[0], x[1]); },
      .samples = {"[2,3]~0.5..2 [3]", "[]{0} []{0} kink -> []{0} <- []{0} []{0}"},
  });
  registry.Add({
      .name = "maximum",
      .doc = "The larger of x and y; a NaN wins. At a tie each gets half the gradient.",
      .inputs = {"x", "y"},
      .dtypes = kAllTypes,
      .expand = Elementwise<kMaximum>,
      .bp = MaximumBp<ShareOfWinner>,
      .fast_bp = MaximumBp<FusedShareOfWinner>,
      .reference = [](Numbers x) { return std::fmax(x[0], x[1]); },
      .samples = {"[4,1] [19]", "[2]{1,1} [2]{1,0} kink <- [2]{0.5,1} [2]{0.5,0}"},
  });
  registry.Add({
      .name = "minimum",
      .doc = "The smaller of x and y; a NaN wins. At a tie each gets half the gradient.",
      .inputs = {"x", "y"},
      .dtypes = kAllTypes,
      .expand = Elementwise<kMinimum>,
      .bp = MinimumBp<ShareOfWinner>,
      .fast_bp = MinimumBp<FusedShareOfWinner>,
      .reference = [](Numbers x) { return std::fmin(x[0], x[1]); },
      .samples = {"[4,1] [19]", "[2]{1,1} [2]{1,0} kink <- [2]{0.5,0} [2]{0.5,1}"},
  });
}

}  // namespace flatgrad::ops
