// Reductions over any axes.
#include <algorithm>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/support/axes.h"
#include "ops/support/squares.h"

namespace flatgrad::ops {
namespace {

Ints AxesOf(const Call& call) {
  const Ints axes = call.IntsFrom(1, "axes").value_or(Ints{});
  return axes.empty() && !call.Bool("noop_if_no_axes") ? Iota(call[0].rank()) : call[0].Axes(axes);
}

// x's shape with the reduced axes as 1.
Shape KeptShape(const Call& call) {
  Shape shape = call[0].shape();
  for (const int64_t axis : AxesOf(call)) shape[axis] = 1;
  return shape;
}

// Gives a result in the kept shape the shape that the node asks for.
Expr Finish(const Call& call, Expr kept) {
  if (call.Bool("keep_dims")) return kept;
  return Reshape(kept, Permuted(kept.shape(), OtherAxes(kept, AxesOf(call))));
}

template <ReduceOp kOp>
Expr Reduction(const Call& call) {
  return Finish(call, EmitReduce(kOp, call[0], AxesOf(call)));
}

Expr SumOver(const Call& call, Expr terms) { return Sum(terms, AxesOf(call), /*keep_dims=*/true); }

int64_t CountOf(const Call& call) { return ElementCount(Permuted(call[0].shape(), AxesOf(call))); }

Expr MeanOver(const Call& call, Expr terms) {
  return Cast(SumOver(call, Widened(terms)) / static_cast<double>(CountOf(call)), terms.dtype());
}

Exprs SumBp(const Backward& b) {
  return {BroadcastTo(Reshape(b.upstream(), KeptShape(b)), b[0].shape())};
}

Exprs ExtremeBp(const Backward& b) {
  const Expr wins = Wins(b[0], Reshape(b.output(), KeptShape(b)));
  const Expr share = Reshape(b.upstream(), KeptShape(b)) / SumOver(b, Cast(wins, b[0].dtype()));
  return {Where(wins, share, 0)};
}

// Multiplying halves together needs no division, so every derivative is exact at zeros.
Expr Product(const Call& call) {
  Expr x = call[0];
  if (x.size() == 0) return Finish(call, Full(x, {x.dtype(), KeptShape(call)}, 1));
  for (const int64_t axis : AxesOf(call)) {
    while (x.dim(axis) > 1) {
      const int64_t half = x.dim(axis) / 2;
      const Exprs parts = Split(x, axis, {half, half, x.dim(axis) % 2});
      x = Concat({parts[0] * parts[1], parts[2]}, axis);
    }
  }
  return Finish(call, x);
}

// Runs a formula on floats, for an op that ONNX also allows on integers.
template <Expr (*kFormula)(const Call&, Expr)>
Expr InFloats(const Call& call) {
  return Finish(call, Cast(kFormula(call, ToFloats(call[0])), call[0].dtype()));
}

Expr Norm2(const Call& call, Expr x) { return RootOf(SumOfSquares(x, AxesOf(call))); }

Expr WideSumOfSquares(const Call& call) {
  return Sum(Square(Cast(call[0], kFloat64)), call.IntList("axes"), /*keep_dims=*/true);
}

// The upstream may be too small or large for x's dtype, but its root is not.
Exprs WideSumOfSquaresBp(const Backward& b) {
  const Expr root = Sqrt(2 * Abs(b.upstream()));
  return {Chain(Cast(Sign(b.upstream()) * root, b[0].dtype()), b[0] * Cast(root, b[0].dtype()))};
}

Expr LogSum(const Call& call, Expr x) { return Log(SumOver(call, x)); }

Expr LogSumExp(const Call& call, Expr x) {
  const Expr largest = StopGradient(Max(x, AxesOf(call), /*keep_dims=*/true));
  const Expr shift = Where(Apply("isfinite", {largest}), largest, 0);
  return Log(SumOver(call, Exp(x - shift))) + shift;
}

Expr Variance(const Call& call) {
  const double freedom = static_cast<double>(CountOf(call)) - call.Float("correction");
  const Expr squares = SumOfSquares(call[0] - MeanOver(call, call[0]), AxesOf(call));
  return Finish(call, Cast(squares / freedom, call[0].dtype()));
}

// Fills in what all reductions share.
Op OverAxes(Op op) {
  if (op.inputs.empty()) op.inputs = {"x"};
  op.inputs.push_back(Optional(Index("axes")));
  op.attrs.insert(
      op.attrs.begin(),
      {OptionalAttr("axes", AttrType::kInts), {"keep_dims", false}, {"noop_if_no_axes", false}});
  return op;
}

Expr LpNormalize(const Call& call) {
  const Expr x = call[0];
  const int64_t p = call.Int("p");
  Require(p == 1 || p == 2, "p is ", p, ", but must be 1 or 2.");
  const Ints axis = {call.Int("axis")};
  const Expr norm = p == 1 ? Sum(Abs(x), axis, /*keep_dims=*/true) : Sqrt(SumOfSquares(x, axis));
  return x * Cast(Where(Equal(norm, 0), 0, 1 / norm), x.dtype());
}

}  // namespace

void AddReductionsOps(OpRegistry& registry) {
  registry.Add(OverAxes({
      .name = "reduce_sum",
      .doc = "The sum over the axes, given as an attribute or an input. With none it is over all "
             "axes, unless noop_if_no_axes. The other reductions choose their axes likewise.",
      .dtypes = kNumbers,
      .expand = Reduction<ReduceOp::kSum>,
      .bp = SumBp,
      .samples = {"[2,2]{1,2,3,4} -> []{10}", "[2,2]{1,2,3,4} int64[1]{-1} -> [2]{3,7}",
                  "[2,2]{1,2,3,4} axes=[0] keep_dims=true -> [1,2]{4,6}", "[3,4,19] axes=[0,2]",
                  "[2]{1,2} noop_if_no_axes=true -> [2]{1,2}", "[0,2] axes=[0] -> [2]{0,0}", "[]"},
      .rejects = {{"[2,3] axes=[2]", "no axis 2"}, {"[2,3] axes=[1,-1]", "repeat"}},
  }));
  registry.Add(OverAxes({
      .name = "reduce_mean",
      .doc = "The mean. Integers truncate toward zero.",
      .dtypes = kNumbers,
      .expand = [](const Call& call) { return Finish(call, MeanOver(call, call[0])); },
      .samples = {"[2,2]{100,120,3,5} axes=[1] -> [2]{110,4}", "[3,4,5] axes=[1]"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_max",
      .doc = "The maximum; a NaN wins. Ties share the gradient equally.",
      .dtypes = kAllTypes,
      .expand = Reduction<ReduceOp::kMaximum>,
      .bp = ExtremeBp,
      .samples = {"[3,19] axes=[0]", "[3]{2,1,2} kink -> []{2} <- [3]{0.5,0,0.5}",
                  "[2]{1,nan} kink -> []{nan}", "[0] kink -> []{-inf}"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_min",
      .doc = "The minimum; a NaN wins. Ties share the gradient equally.",
      .dtypes = kAllTypes,
      .expand = Reduction<ReduceOp::kMinimum>,
      .bp = ExtremeBp,
      .samples = {"[3,19] axes=[1]", "[3]{1,2,1} kink -> []{1} <- [3]{0.5,0,0.5}"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_prod",
      .doc = "The product. Its gradient is exact where factors are 0.",
      .dtypes = kNumbers,
      .expand = Product,
      .fast = Reduction<ReduceOp::kProduct>,
      .samples = {"[3,5] axes=[1]", "[3]{2,0,3} -> []{0} <- [3]{0,6,0}", "[0] -> []{1}"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_all",
      .synonyms = {"all"},
      .doc = "Whether every element is non-zero.",
      .inputs = {Condition("x")},
      .dtypes = kAllTypes,
      .no_gradient = true,
      .expand = Reduction<ReduceOp::kMinimum>,
      .samples = {"[2,2]{1,2,0,1} axes=[1] -> bool[2]{1,0}", "[0] -> bool[]{1}"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_any",
      .synonyms = {"any"},
      .doc = "Whether some element is non-zero.",
      .inputs = {Condition("x")},
      .dtypes = kAllTypes,
      .no_gradient = true,
      .expand = Reduction<ReduceOp::kMaximum>,
      .samples = {"[2,2]{0,2,0,0} axes=[1] -> bool[2]{1,0}", "[0] -> bool[]{0}"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_norm1",
      .doc = "The sum of absolute values.",
      .dtypes = kNumbers,
      .expand = [](const Call& call) { return Finish(call, SumOver(call, Abs(call[0]))); },
      .samples = {"[2]{-3,4} -> []{7}", "[3,4] axes=[0]"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_sqnorm",
      .doc = "The sum of squares.",
      .dtypes = kNumbers,
      .expand = [](const Call& call) { return Finish(call, SumOver(call, Square(call[0]))); },
      .samples = {"[2]{-3,4} -> []{25}", "[3,4] axes=[0]"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_norm2",
      .doc = "The root of the sum of squares. Its gradient is 0 where all elements are.",
      .dtypes = kNumbers,
      .expand = InFloats<Norm2>,
      .samples = {"[2]{-3,4} -> []{5}", "[3,4] axes=[1]", "[2]{0,0} kink -> []{0} <- [2]{0,0}"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_logsum",
      .doc = "The logarithm of the sum.",
      .dtypes = kNumbers,
      .expand = InFloats<LogSum>,
      .samples = {"[2]{0.25,0.75} -> []{0}", "[3,4]~1..3 axes=[1]"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_logsumexp",
      .doc = "log(sum(exp(x))), without overflow.",
      .dtypes = kNumbers,
      .expand = InFloats<LogSumExp>,
      .samples = {"[3,4] axes=[1]", "[2]{1000,-inf} kink -> []{1000} <- [2]{1,0}",
                  "[2]{-inf,-inf} kink -> []{-inf}"},
  }));
  registry.Add(OverAxes({
      .name = "reduce_variance",
      .doc = "The sum of squared deviations from the mean, over the count less the correction.",
      .attrs = {{"correction", 0.0}},
      .expand = Variance,
      .samples = {"[2]{1,3} -> []{1}", "[2]{1,3} correction=1 -> []{2}", "[3,4] axes=[0]"},
  }));
  registry.Add({
      .name = "lp_normalize",
      .doc = "x over its 1-norm or 2-norm along the axis. Where the norm is 0, so "
             "are the result and its gradient.",
      .inputs = {"x"},
      .attrs = {{"axis", -1}, {"p", 2}},
      .expand = LpNormalize,
      .samples = {"[2]{3,-4} -> [2]{0.6,-0.8}", "[2]{1,-3} p=1 -> [2]{0.25,-0.75}", "[3,5] axis=0",
                  "[2]{0,0} kink -> [2]{0,0} <- [2]{0,0}"},
      .rejects = {{"[2] p=3", "1 or 2"}},
  });
  registry.Add({
      .name = "wide_sum_of_squares",
      .doc = "SumOfSquares of support/squares.h.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("axes", AttrType::kInts)},
      .internal = true,
      .expand = WideSumOfSquares,
      .fast_bp = WideSumOfSquaresBp,
  });
  registry.Add({
      .name = "sum_like",
      .doc = "Sums x back to the shape of a value that was broadcast to it, as a partner must.",
      .inputs = {"x", Untyped("like")},
      .dtypes = kNumbers,
      .expand = [](Expr x, Expr like) { return SumTo(x, like.shape()); },
      .samples = {"[2,2]{1,2,3,4} [2] -> [2]{4,6}", "[2,3,4] [3,1]"},
      .rejects = {{"[2,3] [2]", "cannot sum"}},
  });
}

}  // namespace flatgrad::ops
