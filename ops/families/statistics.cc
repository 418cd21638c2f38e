// Statistics of an array, and ops that scale or round it by them.
#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/select_place.h"
#include "ops/support/axes.h"
#include "ops/support/indexing.h"
#include "ops/support/settings.h"
#include "ops/support/squares.h"

namespace flatgrad::ops {
namespace {

// None means all.
Ints AxesOf(const Call& call, size_t operand) {
  const Ints axes = call.IntsFrom(operand, "axes").value_or(Ints());
  return axes.empty() ? Iota(call[0].rank()) : call[0].Axes(axes);
}

// The order of x's axes that puts these last.
Ints WithAxesLast(Expr x, IntSpan axes) { return Joined(OtherAxes(x, axes), axes); }

// A matrix with a row for each place on the other axes. The axes must hold some elements.
Expr AsLines(Expr x, IntSpan axes) {
  const int64_t count = ElementCount(Permuted(x.shape(), axes));
  return Reshape(Transpose(x, WithAxesLast(x, axes)), {x.size() / count, count});
}

Expr SortedPosition(const Call& call) {
  const int64_t place = call.Int("place");
  return Slice(RankLines(call[0], place + 1, /*largest=*/false), 2, place, 1);
}

Expr FastSortedPosition(const Call& call) {
  const primitives::SelectPlace select = {call.Int("place")};
  const Expr lines = call[0];
  const bool fits = lines.dtype() == kFloat32 && lines.size() > 0 && lines.dim(2) <= UINT32_MAX;
  return fits && Supports(select, lines) ? Emit(select, {lines})[0] : Expr();
}

// The element of each line along the last axis that is at `place` once they are sorted.
Expr Ranked(Expr x, int64_t place) {
  const Expr lines = LineByLine(x, x.rank() - 1);
  const Expr position = Apply("sorted_position", {lines}, {{"place", place}});
  return Reshape(Take(lines, position), IntSpan(x.shape()).first(x.rank() - 1));
}

Expr Percentile(const Call& call) {
  const Expr x = call[0];
  const double q = call.Float("q");
  Require(q >= 0 && q <= 100, "q is ", q, ", but must be from 0 to 100");
  const Ints axes = AxesOf(call, 1);
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool reduced = std::ranges::count(axes, axis) > 0;
    if (!reduced || call.Bool("keep_dims")) shape.push_back(reduced ? 1 : x.dim(axis));
  }
  const int64_t count = ElementCount(Permuted(x.shape(), axes));
  Require(count > 0, "axes ", ToString(axes), " of ", ToString(x), " hold no elements");
  const double place = static_cast<double>(count - 1) * q / 100;
  const double rounded[] = {std::floor(place), std::ceil(place), std::nearbyint(place),
                            std::ceil(place - 0.5)};
  const int choice = call.Choice("interpolation", {"lower", "higher", "nearest", "nearest_lower"});
  return Reshape(Ranked(AsLines(x, axes), static_cast<int64_t>(rounded[choice])), shape);
}

Expr NthElement(const Call& call) {
  const int64_t n = call[1].ReadInt();
  const int64_t size = call[0].dim(-1);
  Require(n >= 0 && n < size, "n is ", n, ", but the last axis has ", size, " elements");
  return Ranked(call[0], call.Bool("reverse") ? size - 1 - n : n);
}

Exprs Moments(const Call& call) {
  const Attrs attrs = {{"axes", AxesOf(call, 1)}, {"keep_dims", call.Bool("keep_dims")}};
  return {Apply("reduce_mean", {call[0]}, attrs), Apply("reduce_variance", {call[0]}, attrs)};
}

// The epsilon only keeps the rows without spread finite, and with them their gradient of 0.
Expr Standardize(const Call& call) {
  if (call[0].size() == 0) return call[0];
  const Ints axes = AxesOf(call, 1);
  const Ints order = WithAxesLast(call[0], axes);
  const Expr rows = AsLines(call[0], axes);
  const Expr scaled =
      Apply("layer_norm", {rows}, {{"epsilon", rows.dtype() == kFloat32 ? 1e-76 : 1e-300}});
  const Expr flat =
      Equal(Max(rows, {1}, /*keep_dims=*/true) - Min(rows, {1}, /*keep_dims=*/true), 0);
  return Transpose(Reshape(Where(flat, 0, scaled), Permuted(call[0].shape(), order)),
                   InversePermutation(order));
}

// What shrinks something with these float64 squares to the limit, if it is longer.
Expr Shrinkage(Expr squares, Expr limit) {
  const Expr wide = Cast(limit, kFloat64);
  const Expr within = squares <= Square(wide);
  return Cast(Where(within, 1, wide / Sqrt(Where(within, 1, squares))), limit.dtype());
}

Expr ClipByNorm(const Call& call) {
  return call[0] *
         Shrinkage(SumOfSquares(call[0], AxesOf(call, 2)), NumberFrom(call, 1, "clip_norm"));
}

Exprs ClipByGlobalNorm(const Call& call) {
  Exprs results;
  for (const Expr x : call.inputs())
    results.push_back(Reshape(SumOfSquares(x, Iota(x.rank())), {}));
  const Expr squares = Apply("mergeadd", results);
  const Expr factor = Shrinkage(squares, Scalar(call[0], call.Float("clip_norm")));
  for (size_t index = 0; index < results.size(); ++index) results[index] = call[index] * factor;
  results.push_back(Cast(RootOf(squares), factor.dtype()));
  return results;
}

Expr Histogram(const Call& call) {
  const Expr x = ToFloats(call[0]);
  const int64_t bins = call.Int("num_bins");
  Require(bins > 0, "num_bins is ", bins, ", but must be positive");
  if (x.size() == 0) return Full(x, {kInt64, {bins}}, 0);
  const Expr low = Min(x, Iota(x.rank()));
  const Expr scaled = (x - low) / (Max(x, Iota(x.rank())) - low) * static_cast<double>(bins);
  const Expr places =
      Minimum(Cast(Where(scaled > 0, scaled, 0), kInt64), static_cast<double>(bins - 1));
  return Apply("bincount", {places}, {{"min_length", bins}, {"max_length", bins}});
}

// The levels of fake quantisation, shifted so that 0 is one of them.
struct Levels {
  explicit Levels(const Call& call) {
    const int64_t bits = call.Int("num_bits");
    Require(bits >= 2 && bits <= 16, "num_bits is ", bits, ", but must be from 2 to 16");
    const auto bound = [&](size_t index) {
      const Expr given = call[index];
      if (given.size() == 1) return Reshape(given, {});
      Require(call[0].rank() > 0 && given.shape() == Shape{call[0].dim(-1)}, "a bound is ",
              ToString(given), ", but must be one number or run along the last axis of ",
              ToString(call[0]));
      return given;
    };
    const double least = call.Bool("narrowed") ? 1 : 0;
    const auto most = static_cast<double>((1 << bits) - 1);
    step = (bound(2) - bound(1)) / (most - least);
    divisor = Where(Equal(step, 0), 1, step);
    const Expr zero = Floor(Minimum(Maximum(least - bound(1) / divisor, least), most) + 0.5);
    low = (least - zero) * step;
    high = (most - zero) * step;
  }

  Expr step;
  Expr divisor;
  Expr low;
  Expr high;
};

Expr FakeQuantize(const Call& call) {
  const Levels levels(call);
  const Expr clipped = Minimum(Maximum(call[0], levels.low), levels.high);
  return Floor((clipped - levels.low) / levels.divisor + 0.5) * levels.step + levels.low;
}

Exprs FakeQuantizeBp(const Backward& b) {
  const Levels levels(b);
  const Expr below = b[0] < levels.low;
  const Expr above = b[0] > levels.high;
  const auto passed = [&](Expr outside, Expr bound) {
    const Expr all = Where(outside, b.upstream(), 0);
    return bound.size() == 1 ? Reshape(SumAll(all), bound.shape()) : all;
  };
  return {Where(Or(below, above), 0, b.upstream()), passed(below, b[1]), passed(above, b[2])};
}

}  // namespace

void AddStatisticsOps(OpRegistry& registry) {
  const AttrSpec axes = OptionalAttr("axes", AttrType::kInts);
  registry.Add(MovingData({
      .name = "sorted_position",
      .doc = "The selection beneath percentile; see primitives::SelectPlace.",
      .inputs = {"lines"},
      .attrs = {RequiredAttr("place", AttrType::kInt)},
      .no_gradient = true,
      .internal = true,
      .expand = SortedPosition,
      .fast = FastSortedPosition,
  }));
  registry.Add(MovingData({
      .name = "percentile",
      .doc = "The element at place (n - 1) q / 100 of the n sorted ones along the axes, or along "
             "all. The interpolation only rounds that place: lower, higher, nearest with halves to "
             "even, or nearest_lower with halves down. That element gets the gradient.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("q", AttrType::kFloat),
                {"interpolation", "nearest"},
                {"keep_dims", false},
                axes},
      .expand = Percentile,
      .samples = {"[4]{7,1,5,3} q=50 -> []{5} <- [4]{0,0,1,0}",
                  R"([2,2]{7,1,5,3} q=10 axes=[0] interpolation="higher" keep_dims=true )"
                  "-> [1,2]{7,3}"},
      .rejects = {{"[2] q=101", "from 0 to 100"}},
  }));
  registry.Add(MovingData({
      .name = "nth_element",
      .doc =
          "The nth smallest element along the last axis, from 0, or with reverse the nth largest.",
      .inputs = {"x", Index("n")},
      .attrs = {{"reverse", false}},
      .expand = NthElement,
      .samples =
          {"[4]{7,1,5,3} int32[]{1} -> []{3}",
           "float32[6]{nan,-2,0,-0,-inf,0} int32[]{3} -> float32[]{0} <- float32[6]{0,0,0,1,0,0}",
           "[1,4]{7,1,5,3} int32[]{1} reverse=true -> [1]{5}"},
      .rejects = {{"[2] int32[]{2}", "n is 2"}},
  }));
  registry.Add({
      .name = "moments",
      .doc = "The mean along the axes, or along all, and the variance, which divides by the count.",
      .inputs = {"x", Optional(Index("axes"))},
      .outputs = {"mean", "variance"},
      .attrs = {axes, {"keep_dims", false}},
      .expand = Moments,
      .samples = {"[2]{1,5} -> []{3} []{4}", "[2,3,4] int32[2]{0,2} keep_dims=true"},
  });
  registry.Add({
      .name = "standardize",
      .doc = "(x - mean) / deviation along the axes, or along all, and 0 where there is no spread.",
      .inputs = {"x", Optional(Index("axes"))},
      .attrs = {axes},
      .expand = Standardize,
      .samples = {"[2]{1,5} -> [2]{-1,1}", "[3,5] axes=[1]", "[3,2,4] axes=[2,0]",
                  "[3]{0.1,0.1,0.1} kink -> [3]{0,0,0} <- [3]{0,0,0}"},
  });
  registry.Add(WithSetting({.name = "clipbynorm",
                            .doc = "Shrinks x wherever its 2-norm along the axes, or along all, "
                                   "exceeds clip_norm.",
                            .inputs = {"x"},
                            .attrs = {axes},
                            .expand = ClipByNorm,
                            .samples = {"[2,2]{3,4,0,0} clip_norm=2.5 axes=[1] -> [2,2]{1.5,2,0,0} "
                                        "<- [2,2]{0.08,-0.06,1,1}",
                                        "[3,4] []{1}"}},
                           "clip_norm"));
  registry.Add({
      .name = "clip_by_global_norm",
      .doc = "clipbynorm for each operand, by one norm over them all, which is the last result.",
      .inputs = {Many("x")},
      .outputs = {Many("results")},
      .attrs = {RequiredAttr("clip_norm", AttrType::kFloat)},
      .expand = ClipByGlobalNorm,
      .samples = {"[1]{3} []{4} clip_norm=2.5 -> [1]{1.5} []{2} []{5}"},
  });
  registry.Add({
      .name = "histogram",
      .doc = "How many elements fall in each of num_bins equal bins, from the least to the "
             "greatest, as int64.",
      .inputs = {Setting("x")},
      .attrs = {RequiredAttr("num_bins", AttrType::kInt)},
      .dtypes = kNumbers,
      .no_gradient = true,
      .expand = Histogram,
      .samples = {"[4]{1,9,2,6} num_bins=4 -> int64[4]{2,0,1,1}"},
  });
  registry.Add({
      .name = "fake_quant_with_min_max_vars",
      .synonyms = {"fake_quant_with_min_max_vars_per_channel"},
      .doc =
          "Rounds x, halves up, to 2^num_bits levels from min to max, or to one fewer if "
          "narrowed. The levels are shifted so that 0 is one. The bounds are numbers, or run "
          "along the last axis. The gradient passes to x inside the range, and else to the bound.",
      .departs_from_slope = true,
      .inputs = {"x", Setting("min"), Setting("max")},
      .attrs = {{"num_bits", 8}, {"narrowed", false}},
      .expand = FakeQuantize,
      .bp = FakeQuantizeBp,
      .samples = {"[4]{-3,0.25,0.5,9} []{-0.75} []{2.25} num_bits=2 kink -> [4]{-1,0,1,2} "
                  "<- [4]{0,1,1,0} []{1} []{1}",
                  "[1,2]{0.75,3} [2]{0,0} [2]{1,4} num_bits=2 narrowed=true kink -> [1,2]{1,4}"},
      .rejects = {{"[2] [3] [3]", "last axis"}},
  });
}

}  // namespace flatgrad::ops
