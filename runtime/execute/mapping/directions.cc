#include "runtime/execute/mapping/directions.h"

#include <algorithm>
#include <bit>

#include "base/random.h"
#include "base/refusal.h"
#include "graph/elements.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;

// A test ends a stage of the plan, which takes about as long as so many elements of a result.
constexpr int64_t kLeastElementsToShare = 1 << 14;

// Test 2k has the samples whose bit k is 0, and test 2k + 1 the others. So for any two samples,
// some test has the first and lacks the second.
int64_t TestCount(int64_t samples) {
  return 2 * static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(samples - 1)));
}

// bool [tests, samples, 1]
Expr Tested(Expr beside, int64_t samples) {
  Ints has(TestCount(samples) * samples);
  for (int64_t at = 0; at < std::ssize(has); ++at) {
    const int64_t test = at / samples;
    has[at] = (at % samples >> test / 2) % 2 == test % 2;
  }
  return Constant(beside, Tensor::FromInts({kBool, {TestCount(samples), samples, 1}}, has));
}

// bool [count, count]
Expr Diagonal(Expr beside, int64_t count) {
  return Equal(ExpandDims(Arange(beside, count), 1), Arange(beside, count));
}

}  // namespace

Expr UnitDirections(Expr x) {
  Require(IsFloat(x.dtype()), "a Jacobian is of floats, but the value is ", ToString(x), ".");
  return Reshape(Cast(Diagonal(x, x.size()), x.dtype()), Stacked(x.type(), x.size()).shape);
}

Expr SharedDirections(Expr x, ops::ExprSpan others) {
  const int64_t samples = x.rank() > 0 && x.size() > 0 ? x.dim(0) : 1;
  const int64_t each = x.size() / samples;
  // Random numbers of 16 bits could well cancel.
  const auto suits = [&](Expr y) {
    return y.rank() > 0 && y.dim(0) == samples && IsFloat(y.dtype()) && !IsHalf(y.dtype()) &&
           y.size() >= kLeastElementsToShare / std::max<int64_t>(x.size(), 1) && y.size() > 0;
  };
  if (!IsFloat(x.dtype()) || IsHalf(x.dtype()) || !std::ranges::all_of(others, suits) ||
      3 * (each + TestCount(samples)) >= 2 * x.size()) {
    return Full(x, Stacked(x.type(), 0), 0);
  }
  std::vector<double> numbers(x.size());
  for (int64_t at = 0; at < x.size(); ++at) numbers[at] = 1 + RandomUnit(/*key=*/1, at);
  const Expr random = Constant(x, Tensor::FromDoubles({x.dtype(), {samples, each}}, numbers));
  const Expr units =
      BroadcastTo(ExpandDims(Cast(Diagonal(x, each), x.dtype()), 1), {each, samples, each});
  const Expr all = ops::Concat({units, Where(Tested(x, samples), random, 0)}, 0);
  return Reshape(all, Stacked(x.type(), all.dim(0)).shape);
}

ops::Exprs AsFromUnitDirections(Expr x, ops::ExprSpan stacks) {
  if (stacks[0].dim(0) == 0) return {};
  const int64_t samples = x.dim(0);
  const int64_t each = x.size() / samples;
  const int64_t tests = TestCount(samples);
  Expr leak;
  ops::Exprs whole;
  for (const Expr stack : stacks) {
    const Expr rows = Reshape(stack, {each + tests, samples, -1});
    const Expr outside = Where(Tested(x, samples), 0, Abs(Slice(rows, 0, each, tests)));
    leak = leak ? leak + SumAll(outside) : SumAll(outside);
    const Expr own = Reshape(Diagonal(x, samples), {samples, 1, samples, 1});
    Shape shape = stack.shape();
    shape[0] = x.size();
    whole.push_back(Reshape(Where(own, Slice(rows, 0, 0, each), 0), shape));
  }
  return Equal(leak, 0).ReadInt() != 0 ? whole : ops::Exprs();
}

}  // namespace flatgrad::runtime
