// Arithmetic on any number of operands that broadcast, and on operands that keep their own dtypes.
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/copy_bits.h"

namespace flatgrad::ops {
namespace {

Expr Fold(absl::string_view op, ExprSpan operands) {
  Expr result = operands.front();
  for (const Expr x : operands.subspan(1)) result = Apply(op, {result, x});
  return result;
}

Exprs ShareAmongWinners(const Backward& b) {
  Exprs wins;
  Exprs counts;
  for (const Expr x : b.inputs()) {
    wins.push_back(Wins(x, b.output()));
    counts.push_back(Cast(wins.back(), x.dtype()));
  }
  const Expr share = b.upstream() / Fold("add", counts);
  Exprs gradients;
  for (const Expr won : wins) gradients.push_back(Where(won, share, 0));
  return gradients;
}

Expr Raise(Expr x, Expr y) {
  if (IsFloat(x.dtype())) return Pow(x, Cast(y, x.dtype()));
  const DType wide = IsFloat(y.dtype()) ? kFloat64 : kInt64;
  return Cast(Pow(Cast(x, wide), Cast(y, wide)), x.dtype());
}

Expr BitCast(const Call& call) {
  const Expr x = call[0];
  const DType dtype = call.DTypeAttr("dtype");
  Require(SizeOf(dtype) == SizeOf(x.dtype()), "cannot read the bits of ", ToString(x), " as ",
          NameOf(dtype), ", which has another width");
  // A bool must be 0 or 1, and integers keep their bits anyway.
  if (!IsFloat(dtype) && !IsFloat(x.dtype())) return Cast(x, dtype);
  return Emit(primitives::CopyBits{dtype}, {x})[0];
}

}  // namespace

void AddMixedOperandsOps(OpRegistry& registry) {
  registry.Add({
      .name = "sum_n",
      .doc = "The sum of inputs that broadcast.",
      .kind = OpKind::kSum,
      .inputs = {Many("x")},
      .dtypes = kNumbers,
      .expand = [](const Call& call) { return Fold("add", call.inputs()); },
      .samples = {"[2,1]{1,2} [2]{10,20} []{5} -> [2,2]{16,26,17,27}", "[3]"},
  });
  registry.Add({
      .name = "mean_n",
      .doc = "The mean of inputs that broadcast.",
      .kind = OpKind::kSum,
      .inputs = {Many("x")},
      .expand =
          [](const Call& call) {
            return Fold("add", call.inputs()) / static_cast<double>(call.inputs().size());
          },
      .samples = {"[2]{1,4} [1]{2} []{3} -> [2]{2,3}", "[3]"},
  });
  registry.Add({
      .name = "maximum_n",
      .doc = "The maximum of inputs that broadcast; a NaN wins. Ties share the gradient equally.",
      .inputs = {Many("x")},
      .dtypes = kNumbers,
      .expand = [](const Call& call) { return Fold("maximum", call.inputs()); },
      .bp = ShareAmongWinners,
      .samples = {"[4,1] [19] []",
                  "[2]{1,2} [2]{1,3} []{1} []{1} kink -> [2]{1,3} "
                  "<- [2]{0.25,0} [2]{0.25,1} []{0.25} []{0.25}"},
  });
  registry.Add({
      .name = "minimum_n",
      .doc = "The minimum of inputs that broadcast; a NaN wins. Ties share the gradient equally.",
      .inputs = {Many("x")},
      .dtypes = kNumbers,
      .expand = [](const Call& call) { return Fold("minimum", call.inputs()); },
      .bp = ShareAmongWinners,
      .samples = {"[4,1] [19] []", "[2]{1,5} [2]{2,4} []{3} -> [2]{1,3}"},
  });
  registry.Add({
      .name = "raise",
      .doc = "pow, in x's dtype whatever y's is.",
      .inputs = {"x", Untyped("y")},
      .dtypes = kNumbers,
      .expand = Raise,
      .samples = {"[2,3]~1..3 [3]~0..3", "[2]{2,3} int64[]{2} -> [2]{4,9}",
                  "int32[2]{4,10} float32[]{0.5} kink -> int32[2]{2,3}"},
  });
  registry.Add(MovingData({
      .name = "bitcast",
      .doc = "x's bits, read as another dtype of the same width.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("dtype", AttrType::kString)},
      .no_gradient = true,
      .expand = BitCast,
      .samples = {R"(int32[2]{1065353216,0} dtype="float32" -> float32[2]{1,0})",
                  R"(int8[1]{-1} dtype="uint8" -> uint8[1]{255})"},
      .rejects = {{R"(int32[2] dtype="int64")", "another width"}},
  }));
}

}  // namespace flatgrad::ops
