// Weights that a model's file holds as integers, and that train as floats.
#include <cmath>

#include "ops/language/registry.h"
#include "ops/support/axes.h"

namespace flatgrad::ops {
namespace {

// How far past the last integer a weight may lie, in steps, and still round to it.
constexpr double kSlack = 0.49;
constexpr double kScaleOfZeros = 1e-9;

struct Grid {
  explicit Grid(const Call& call) : w(call[0]), range(call.IntList("range")) {
    const DType dtype = call.DTypeAttr("dtype");
    Require(IsInteger(dtype) && range.size() == 2 && range[0] < range[1],
            "dtype must be of integers, and range the lowest and the highest of them");
    low = static_cast<double>(range[0]);
    high = static_cast<double>(range[1]);
    Ints others = Iota(w.rank());
    Shape shape;
    if (call.Has("axis")) {
      const int axis = w.Axis(call.Int("axis"));
      attrs.Set("axis", axis);
      shape = {w.dim(axis)};
      others = OtherAxes(w, {axis});
    }
    const auto one_or_each = [&](Expr given) {
      Require(given.size() == 1 || given.shape() == shape,
              "a scale or zero point must be one number or ", ToString(shape), ", but is ",
              ToString(given));
      return given.size() == 1 ? Reshape(given, {}) : given;
    };
    zero = call[2] ? Cast(one_or_each(call[2]), dtype)
                   : Full(w, {dtype, {}}, std::ceil((low + high) / 2));
    scale = call[1] ? Cast(one_or_each(call[1]), w.dtype()) : Scalar(w, 0);
    if (call.Bool("grows") && w.size() > 0) {
      const Expr at = Cast(zero, w.dtype());
      scale = Maximum(scale, Maximum(Where(at < high, Max(w, others) / (high + kSlack - at), 0),
                                     Where(at > low, Min(w, others) / (low - kSlack - at), 0)));
    }
    scale = Where(scale > 0, scale, kScaleOfZeros);
  }

  Expr w;
  Ints range;
  double low;
  double high;
  Attrs attrs;
  Expr scale;
  Expr zero;
};

Exprs RoundWeights(const Call& call) {
  const Grid grid(call);
  const Expr integers =
      Apply("clip", {Apply("quantize", {grid.w, grid.scale, grid.zero}, grid.attrs)},
            {{"min", grid.low}, {"max", grid.high}});
  return {Apply("dequantize", {integers, grid.scale, grid.zero}, grid.attrs), integers, grid.scale,
          grid.zero};
}

// A weight that was rounded, and not cut off, lies within half a step of its result.
Exprs RoundWeightsBp(const Backward& b) {
  Expr step = b.output(2);
  if (step.rank() > 0) step = Apply("align_to", {step, b[0]}, {{"axes", Ints{b.Int("axis")}}});
  return {Where(Abs(b[0] - b.output()) > 0.501 * step, 0, b.upstream())};
}

}  // namespace

void AddRoundedWeightsOps(OpRegistry& registry) {
  registry.Add({
      .name = "round_weights",
      .doc = "fake_quantize for weights, to the integers in `range`, with one scale or one for "
             "each place on the axis. "
             "If it `grows`, a scale is raised as far as the weights need, from 0 if there is "
             "none. The zero point "
             "defaults to the middle of the range. The other results are what a file stores.",
      .kind = OpKind::kRounding,
      .departs_from_slope = true,
      .inputs = {"w", Optional(Setting(Untyped("scale"))), Optional(Index("zero_point"))},
      .outputs = {"y", "integers", "scale", "zero_point"},
      .attrs = {{"range", Ints{-127, 127}},
                {"dtype", "int8"},
                {"grows", true},
                OptionalAttr("axis", AttrType::kInt)},
      .expand = RoundWeights,
      .bp = RoundWeightsBp,
      .samples = {"[3]{-2.5,4.5,200} []{2} kink -> [3]{-2,4,200} int8[3]{-1,2,100} []{2} int8[]{0} "
                  "<- [3]{1,1,1} []{0}",
                  "[3]{-9,1.5,30} []{2} uint8[]{1} range=[0,7] dtype=\"uint8\" grows=false kink "
                  "-> [3]{-2,2,12} uint8[3]{0,2,7} <- [3]{0,1,0} []{0}",
                  "float32[2,2]{1,-2,14.98,4} float32[]{1} range=[-7,7] axis=0 kink -> "
                  "float32[2,2]{1,-2,14,4} "
                  "int8[2,2]{1,-2,7,2} float32[2]{1,2}"},
      .rejects = {{"[2,3] [3] axis=0", "one number or [2]"},
                  {"[2] dtype=\"float32\"", "must be of integers"}},
  });
}

}  // namespace flatgrad::ops
