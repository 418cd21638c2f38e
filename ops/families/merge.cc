// Element-wise merges of any number of inputs of one shape.
#include <numeric>

#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

ExprSpan OfOneShape(const Call& call) {
  for (size_t index = 1; index < call.inputs().size(); ++index) {
    if (call[index].shape() == call[0].shape()) continue;
    Refuse("all inputs must have one shape, but input 0 is ", ToString(call[0]), " and input ",
           index, " is ", ToString(call[index]), ". This op does not broadcast.");
  }
  return call.inputs();
}

// The sum of term(x) over all inputs. Long lists are halved, which keeps rounding errors small.
Expr SumOf(ExprSpan inputs, absl::FunctionRef<Expr(Expr)> term) {
  if (inputs.size() > 8) {
    const Expr first_half = SumOf(inputs.first(inputs.size() / 2), term);
    return first_half + SumOf(inputs.subspan(inputs.size() / 2), term);
  }
  Expr sum = term(inputs.front());
  for (const Expr x : inputs.subspan(1)) sum = sum + term(x);
  return sum;
}

Expr MergeAdd(const Call& call) {
  return SumOf(OfOneShape(call), [](Expr x) { return x; });
}

// A graph is differentiated without its dtypes, so it also sums the zeros that bools get.
Expr SumGradients(const Call& call) {
  return call[0].dtype() == kBool ? ZerosLike(OfOneShape(call)[0]) : MergeAdd(call);
}

Exprs UpstreamToEach(const Backward& b) { return Exprs(b.inputs().size(), b.upstream()); }

Expr MergeAverage(const Call& call) {
  const ExprSpan inputs = OfOneShape(call);
  const DType dtype = call[0].dtype();
  const auto count = static_cast<double>(inputs.size());
  if (IsFloat(dtype)) return MergeAdd(call) / count;
  // A double holds the sum of 2^20 integers of 32 bits, and their mean well enough to truncate.
  if (SizeOf(dtype) < 8 && count <= 0x1p20) {
    return Cast(SumOf(inputs, [](Expr x) { return Cast(x, kFloat64); }) / count, dtype);
  }
  // Wider ones are split into quotients and remainders, whose sums cannot overflow.
  const Expr divisor = call.Constant(Tensor::Scalar(dtype == kUInt64 ? kUInt64 : kInt64, count));
  const auto quotient = [&](Expr x) { return Apply("floordiv", {x, divisor}); };
  const auto remainder = [&](Expr x) { return Apply("floormod", {x, divisor}); };
  const Expr remainders = SumOf(inputs, remainder);
  const Expr floor = SumOf(inputs, quotient) + quotient(remainders);
  return Cast(Where(And(0 > floor, remainder(remainders) > 0), floor + 1, floor), dtype);
}

Expr MergeMax(const Call& call) {
  Expr largest = call[0];
  for (const Expr x : OfOneShape(call).subspan(1)) largest = Maximum(largest, x);
  return largest;
}

// The upstream travels along the inputs until a winner takes it; the last takes what is left.
Exprs MergeMaxBp(const Backward& b) {
  Exprs gradients;
  Expr left = b.upstream();
  for (const Expr x : b.inputs().first(b.inputs().size() - 1)) {
    const Expr wins = Wins(x, b.output());
    gradients.push_back(Where(wins, left, 0));
    left = Where(wins, 0, left);
  }
  gradients.push_back(left);
  return gradients;
}

Expr MergeMaxIndex(const Call& call) {
  const Expr largest = MergeMax(call);
  const DType dtype = call.DTypeAttr("dtype");
  auto last = static_cast<double>(call.inputs().size() - 1);
  Require(IsInteger(dtype) && Tensor::Scalar(dtype, last).DoubleAt(0) == last, "dtype ",
          NameOf(dtype), " is not an integer type that holds positions up to ", last);
  Expr position = Full(largest, {dtype, largest.shape()}, last);
  for (size_t index = call.inputs().size() - 1; index-- > 0;) {
    position = Where(Wins(call[index], largest), static_cast<double>(index), position);
  }
  return position;
}

}  // namespace

void AddMergeOps(OpRegistry& registry) {
  registry.Add({
      .name = "mergeadd",
      .synonyms = {"mergesum", "add_n", "addn", "accumulate_n", "accumulaten"},
      .doc = "The sum of inputs of one shape.",
      .kind = OpKind::kSum,
      .inputs = {Many("x")},
      .dtypes = kNumbers,
      .expand = MergeAdd,
      .bp = UpstreamToEach,
      .reference = [](Numbers x) { return std::accumulate(x.begin(), x.end(), 0.0); },
      .samples = {"[5]", "[2,19] [2,19] [2,19]", "[] [] [] [] [] [] [] [] [] [] []", "[0] [0]"},
      .rejects = {{"[2,3] [3]", "one shape"}},
  });
  registry.Add({
      .name = "sum_gradients",
      .doc = "The sum of the gradients that reach one value, in a differentiated graph. It is "
             "mergeadd, but also takes the gradients of a bool, which are all false.",
      .inputs = {Many("x")},
      .dtypes = kAllTypes,
      .expand = SumGradients,
      .bp = UpstreamToEach,
      .samples = {"[2]{0,0} [2]{0,0} -> [2]{0,0}", "[2,19] [2,19] [2,19]",
                  "float32[2]{1,2} float32[2]{3,5} -> float32[2]{4,7}"},
      .rejects = {{"[2,3] [3]", "one shape"}},
  });
  registry.Add({
      .name = "mergeavg",
      .doc = "The mean of inputs of one shape. For integers it is exact, truncated toward zero, "
             "and never overflows.",
      .kind = OpKind::kSum,
      .inputs = {Many("x")},
      .dtypes = kNumbers,
      .expand = MergeAverage,
      .bp =
          [](const Backward& b) {
            return Exprs(b.inputs().size(), b.upstream() / static_cast<double>(b.inputs().size()));
          },
      .reference =
          [](Numbers x) {
            return std::accumulate(x.begin(), x.end(), 0.0) / static_cast<double>(x.size());
          },
      .samples = {"[5]", "[2,19]~-120..120 [2,19]~-120..120 [2,19]~-120..120", "[] []", "[0] [0]",
                  "int64[1]{-9e18} int64[1]{-9e18} -> int64[1]{-9e18}"},
  });
  registry.Add({
      .name = "mergemax",
      .synonyms = {"MergeMax"},
      .doc = "The maximum of inputs of one shape; a NaN wins. The first winner gets the gradient.",
      .inputs = {Many("x")},
      .dtypes = kNumbers,
      .expand = MergeMax,
      .bp = MergeMaxBp,
      .samples = {"[5]", "[2,19] [2,19] [2,19]", "[0] [0]",
                  "[2]{1,2} [2]{1,3} kink -> [2]{1,3} <- [2]{1,0} [2]{0,1}",
                  ("[2]{-inf,1} [2]{-inf,nan} [2]{-inf,nan} kink -> [2]{-inf,nan} "
                   "<- [2]{1,0} [2]{0,1} [2]{0,0}")},
      .rejects = {{"[2,3] [3,2]", "one shape"}},
  });
  registry.Add({
      .name = "mergemaxindex",
      .synonyms = {"MergeMaxIndex"},
      .doc = "The position of the first input that holds the maximum; a NaN wins.",
      .inputs = {Many("x")},
      .attrs = {{"dtype", kInt32}},
      .dtypes = kNumbers,
      .no_gradient = true,
      .expand = MergeMaxIndex,
      .samples = {"[3]{1,0,0} [3]{1,2,0} [3]{0,2,3} -> int32[3]{0,1,2}", "[2] -> int32[2]{0,0}",
                  R"([2]{-inf,1} [2]{-inf,nan} dtype="int64" -> int64[2]{0,1})"},
      .rejects = {{R"([1] [1] dtype="float32")", "not an integer"}},
  });
}

}  // namespace flatgrad::ops
