// Random ops that pick from an array, or draw from a distribution with parameters. Like all random
// ops, they give the same for the same key and seed.
#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/special.h"
#include "ops/support/indexing.h"
#include "ops/support/units.h"

namespace flatgrad::ops {
namespace {

using primitives::SpecialFunction;

// One draw for each parameter, for each place of the shape that is the first operand.
Expr Draws(const Call& call, SpecialFunction function, Expr parameters) {
  const Shape shape = Joined(call[0].ReadInts(), parameters.shape());
  CheckShape(shape);
  const Expr wide = BroadcastTo(Cast(parameters, kFloat64), shape);
  if (wide.size() == 0) return Cast(wide, parameters.dtype());
  return Cast(Emit(primitives::Special{function}, {wide, FineUnits(call, shape)})[0],
              parameters.dtype());
}

Expr Gamma(const Call& call) {
  if (!call[2]) return Draws(call, SpecialFunction::kGammaDraw, call[1]);
  const Expr shapes = BroadcastTo(call[1], (call[1] + call[2]).shape());
  return Draws(call, SpecialFunction::kGammaDraw, shapes) / call[2];
}

Expr Multinomial(const Call& call) {
  Require(call[0].rank() == 2, "logits must have two axes, but are ", ToString(call[0]));
  const int batch = call[0].Axis(call.Int("batch_axis"));
  const Expr drawn =
      Apply("multinomial", {MoveAxis(call[0], batch, 0), call[2]},
            {{"sample_size", call[1].ReadInt()}, {"dtype", kInt64}, {"seed", call.Int("seed")}});
  return MoveAxis(drawn, 0, batch);
}

Expr Shuffle(const Call& call) {
  if (call[0].rank() == 0 || call[0].size() == 0) return call[0];
  const int64_t count = call[0].dim(0);
  const Expr order = RankLines(FineUnits(call, {1, 1, count, 1}), count, /*largest=*/false);
  return Gather(call[0], Reshape(order, {count}), 0);
}

Expr Crop(const Call& call) {
  Expr x = call[0];
  const Ints shape = call[1].ReadInts();
  Require(std::ssize(shape) == x.rank(), "the shape ", ToString(shape),
          " must have a size for each axis of ", ToString(x));
  const Expr units = FineUnits(call, {x.rank()});
  for (int axis = 0; axis < x.rank(); ++axis) {
    Require(shape[axis] >= 0 && shape[axis] <= x.dim(axis), "cannot cut the shape ",
            ToString(shape), " out of ", ToString(call[0]));
    const auto spare = static_cast<double>(x.dim(axis) - shape[axis]);
    const Expr start = Cast(Slice(units, 0, axis, 1) * (spare + 1), kInt64);
    if (spare > 0) x = Gather(x, start + Arange(x, shape[axis]), axis);
  }
  return x;
}

Expr AlphaDropout(const Call& call) {
  const Expr kept = Units(call, {kFloat32, call[0].shape()}) < call.Float("probability");
  return call.Float("alpha") * Where(kept, call[0], call.Float("beta")) + call.Float("alpha1");
}

Op Keyed(Op op) {
  op.inputs.push_back(Optional(Index("key")));
  op.attrs.emplace_back("seed", 0);
  return op;
}

}  // namespace

void AddSamplersOps(OpRegistry& registry) {
  registry.Add(Keyed({
      .name = "random_gamma",
      .doc = "Draws from the gamma distribution with shape alpha and rate beta, which broadcast. "
             "The result has the given shape, and then theirs.",
      .inputs = {Index("shape"), Setting("alpha"), Optional(Setting("beta"))},
      .no_gradient = true,
      .expand = Gamma,
      .samples = {"int32[1]{2} [1]{0} -> [2,1]{0,0}", "int32[0] [2]~1..3 [3,1]~1..2 int64[]{7}"},
  }));
  registry.Add(Keyed({
      .name = "random_poisson",
      .doc = "Draws from Poisson's distribution with mean lambda, in its dtype. The result has the "
             "given shape, and then lambda's.",
      .inputs = {Index("shape"), Setting("lambda")},
      .no_gradient = true,
      .expand =
          [](const Call& call) { return Draws(call, SpecialFunction::kPoissonDraw, call[1]); },
      .samples = {"int32[1]{2} [1]{0} -> [2,1]{0,0}", "int32[1]{3} [2]{2,40} int64[]{7}"},
  }));
  registry.Add(Keyed({
      .name = "random_multinomial",
      .doc =
          "multinomial with the count as an operand, int64 results, and the batch on either axis.",
      .inputs = {Setting("logits"), Index("count")},
      .attrs = {{"batch_axis", 0}},
      .no_gradient = true,
      .expand = Multinomial,
      .samples = {"[2,2]{-inf,99,0,0} int32[]{1} batch_axis=1 -> int64[1,2]{1,0}"},
  }));
  registry.Add(MovingData(Keyed({
      .name = "random_shuffle",
      .doc = "The rows of x in a random order.",
      .inputs = {"x"},
      .expand = Shuffle,
      .samples = {"[2,2]{1,2,1,2} -> [2,2]{1,2,1,2} <- [2,2]{1,1,1,1}", "[9,2] int64[]{7}"},
  })));
  registry.Add(MovingData(Keyed({
      .name = "random_crop",
      .doc = "A part of x that has the given shape, from a random place.",
      .inputs = {"x", Index("shape")},
      .expand = Crop,
      .samples = {"[2,2]{1,2,1,2} int32[2]{1,2} -> [1,2]{1,2}", "[5,4] int32[2]{2,3} int64[]{7}"},
      .rejects = {{"[2] int32[1]{3}", "cannot cut"}},
  })));
  registry.Add(Keyed({
      .name = "alpha_dropout",
      .doc = "alpha * x + alpha1, where each element of x is kept with the probability, and else "
             "replaced by beta. Unlike dropout, it draws in every mode.",
      .inputs = {"x"},
      .attrs = {{"probability", 0.5}, {"alpha", 1.0}, {"alpha1", 0.0}, {"beta", 0.0}},
      .expand = AlphaDropout,
      .samples = {"[1]{3} probability=0 alpha=2 alpha1=1 beta=4 -> [1]{9}", "[3,9] alpha=2"},
  }));
}

}  // namespace flatgrad::ops
