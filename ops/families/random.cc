// Random ops, which are pure: element i is a function of i, the key operand and the seed attribute.
// So a partner draws what its op drew, and the order of drawing changes nothing.
#include <numbers>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/order.h"
#include "ops/support/units.h"

namespace flatgrad::ops {
namespace {

TensorType DrawnType(const Call& call) {
  TensorType type = call[0] ? call[0].type() : TensorType{kFloat32, call.IntList("shape")};
  Require(!call[0] || !call.Has("shape"), "give either a shape or a value to take it from");
  if (call.Has("dtype")) type.dtype = call.DTypeAttr("dtype");
  Require(IsFloat(type.dtype), "the result must be a float, not ", NameOf(type.dtype));
  return type;
}

Expr Uniform(const Call& call) {
  const TensorType type = DrawnType(call);
  const double low = call.Float("low");
  return Cast(Units(call, type) * (call.Float("high") - low) + low, type.dtype);
}

// The Box-Muller transform.
Expr Normal(const Call& call) {
  const TensorType type = DrawnType(call);
  const Expr radius = Sqrt(-2 * Log1p(-Units(call, type)));
  const Expr unit = radius * Apply("cos", {2 * std::numbers::pi * Units(call, type, 1)});
  return Cast(unit * call.Float("scale") + call.Float("mean"), type.dtype);
}

Expr Bernoulli(const Call& call) {
  const Expr p = call[0];
  Require(IsFloat(p.dtype()), "probabilities must be floats, but are ", ToString(p));
  return Cast(Units(call, p.type()) < p, call.DTypeOr("dtype", p.dtype()));
}

// A draw is the first class whose running sum of weights is over a uniform share of them all. That
// share is fine enough for any number of classes.
Expr Multinomial(const Call& call) {
  const Expr logits = call[0];
  Require(logits.rank() == 2 && logits.dim(1) > 0, "logits must be [batch, classes], but are ",
          ToString(logits));
  const TensorType type = {kFloat64, {logits.dim(0), call.Int("sample_size")}};
  CheckShape(type.shape);
  const Expr top = Max(logits, {1}, /*keep_dims=*/true);
  const Expr weights = Where(Wins(logits, top), 1, Where(IsNan(top), 0, Exp(logits - top)));
  const Expr sums = Apply("cumsum", {Cast(weights, kFloat64)}, {{"axis", 1}});
  const Expr share = FineUnits(call, type.shape);
  const Expr drawn =
      Emit(primitives::Bisect(), {sums, share * Slice(sums, 1, logits.dim(1) - 1, 1)})[0];
  return Cast(drawn, call.DTypeAttr("dtype"));
}

Exprs Dropout(const Call& call) {
  const Expr x = call[0];
  const bool training = call[2] ? call[2].ReadInt() != 0 : call.Bool("training");
  const double ratio = !training ? 0 : call[1] ? call[1].ReadFloat() : call.Float("ratio");
  Require(ratio >= 0 && ratio <= 1, "ratio is ", ratio, ", but must be from 0 to 1");
  if (ratio == 0) return {x, Full(x, {kBool, x.shape()}, 1)};
  const Expr kept = Units(call, {kFloat32, x.shape()}) >= ratio;
  return {Where(kept, x * (ratio < 1 ? 1 / (1 - ratio) : 0), 0), kept};
}

Op Draw(Op op) {
  op.inputs = {Optional(Setting(Untyped("like"))), Optional(Index("key"))};
  op.attrs.insert(op.attrs.end(), {OptionalAttr("shape", AttrType::kInts),
                                   OptionalAttr("dtype", AttrType::kString),
                                   {"seed", 0}});
  op.no_gradient = true;
  return op;
}

}  // namespace

void AddRandomOps(OpRegistry& registry) {
  registry.Add(Draw({
      .name = "random_uniform",
      .doc = "Uniform numbers from low to high, in a given shape or another value's. Like every "
             "random op, it gives the same numbers for the same key and seed. A key may be "
             "[key, first, count], to draw for count samples from first on what the whole batch "
             "would draw for them.",
      .attrs = {{"low", 0.0}, {"high", 1.0}},
      .expand = Uniform,
      .samples = {"[2] low=3 high=3 -> [2]{3,3}", "_ int64[]{7} shape=[3,19]"},
      .rejects = {{"[2] int64[2]", "one integer"}, {"int32[2]", "must be a float"}},
  }));
  registry.Add(Draw({
      .name = "random_normal",
      .doc = "Normal numbers, whose standard deviation is scale.",
      .attrs = {{"mean", 0.0}, {"scale", 1.0}},
      .expand = Normal,
      .samples = {"[2] mean=3 scale=0 -> [2]{3,3}", "[3,19] int64[]{7}"},
  }));
  registry.Add({
      .name = "bernoulli",
      .doc = "1 with each given probability, and else 0.",
      .inputs = {Setting(Untyped("probabilities")), Optional(Index("key"))},
      .attrs = {OptionalAttr("dtype", AttrType::kString), {"seed", 0}},
      .no_gradient = true,
      .expand = Bernoulli,
      .samples = {"[4]{0,1,1,0} -> [4]{0,1,1,0}", R"([3,19]~0..1 int64[]{7} dtype="bool")"},
  });
  registry.Add({
      .name = "multinomial",
      .doc = "sample_size classes for each row, drawn from the softmax of its logits.",
      .inputs = {Setting("logits"), Optional(Index("key"))},
      .attrs = {{"sample_size", 1}, {"dtype", kInt32}, {"seed", 0}},
      .no_gradient = true,
      .expand = Multinomial,
      .samples = {"[2,2]{-inf,0,99,0} sample_size=3 -> int32[2,3]{1,1,1,0,0,0}"},
      .rejects = {{"[3]", "[batch, classes]"}},
  });
  registry.Add({
      .name = "dropout",
      .doc = "In training, 0 with probability ratio and else x / (1 - ratio); the mask tells which "
             "were kept. Otherwise x itself. Only x has a gradient.",
      .kind = OpKind::kDropout,
      .inputs = {"x", Optional(Setting(Untyped("ratio"))), Optional(Condition("training")),
                 Optional(Index("key"))},
      .outputs = {"y", Optional("mask")},
      .attrs = {{"ratio", 0.5}, {"training", false}, {"seed", 0}},
      .expand = Dropout,
      .samples = {"[2]{1,2} outputs:2 -> [2]{1,2} bool[2]{1,1}", "[3,19] training=true ratio=0.25",
                  "[3,19] _ bool[]{1} int64[]{7}", "[2]{1,2} training=true ratio=1 -> [2]{0,0}"},
      .rejects = {{"[2] training=true ratio=2", "from 0 to 1"}},
  });
}

}  // namespace flatgrad::ops
