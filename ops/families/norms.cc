// Normalisations of channels, and over any axes. Those of rows are in row_norms.cc.
#include <algorithm>

#include "ops/language/registry.h"
#include "ops/language/tracer.h"
#include "ops/support/axes.h"
#include "ops/support/squares.h"

namespace flatgrad::ops {
namespace {

// Operand `index`, if it is there, shaped to broadcast along that axis of x.
Expr PerChannel(const Call& call, int index, int axis) {
  const Expr x = call[0];
  const Expr values = call[index];
  if (!values) return values;
  if (values.size() != x.dim(axis)) {
    Refuse("the ", call.op().inputs[index].name, " is ", ToString(values), ", but x: ", ToString(x),
           " has ", x.dim(axis), " channels along axis ", axis, ". Give one value for each.");
  }
  Shape shape(x.rank() - axis, 1);
  shape[0] = x.dim(axis);
  return Reshape(values, shape);
}

Expr ScaleAndShift(Expr x, Expr scale, Expr shift) {
  if (scale && shift) return MulAdd(x, scale, shift);
  return scale ? x * scale : shift ? x + shift : x;
}

// The operands are floats of one dtype.
Exprs NormalizeBatch(const Call& call) {
  const Expr x = call[0];
  if (x.rank() == 1 && call.Int("axis") == 1) {
    Exprs results = ApplyAll("batch_norm", {ExpandDims(x, 1), call[1], call[2], call[3], call[4]},
                             call.attrs());
    results[0] = Squeeze(results[0], 1);
    return results;
  }
  const int axis = x.Axis(call.Int("axis"));
  const Expr scale = PerChannel(call, 1, axis);
  const Expr bias = PerChannel(call, 2, axis);
  const Expr given_mean = PerChannel(call, 3, axis);
  const Expr given_variance = PerChannel(call, 4, axis);
  const auto factor_for = [&](Expr variance) {
    return Cast((scale ? Term(scale) : 1) / Sqrt(variance + call.Float("epsilon")), x.dtype());
  };
  const auto count =
      static_cast<double>(x.size()) / std::max(static_cast<double>(x.dim(axis)), 1.0);
  if (!call.Bool("training") || count < static_cast<double>(call.Int("least_count"))) {
    // All but the last step is on vectors of channels, and folds if they are constants.
    const Expr factor = factor_for(given_variance);
    const Expr shift = bias ? bias - given_mean * factor : -given_mean * factor;
    return {MulAdd(x, factor, shift), call[3], call[4]};
  }
  const Ints others = OtherAxes(x, {axis});
  const Expr mean = Mean(x, others, /*keep_dims=*/true);
  const Expr variance = MeanOfSquares(x - mean, others);
  const double momentum = call.Float("momentum");
  const auto updated = [&](Expr running, Expr current) {
    return running * momentum + Cast(Reshape(current, running.shape()) * (1 - momentum), x.dtype());
  };
  const double correction = call.Bool("unbiased") && count > 1 ? count / (count - 1) : 1;
  return {ScaleAndShift(x - mean, factor_for(variance), bias), updated(call[3], mean),
          updated(call[4], variance * correction)};
}

// Mixed precision keeps the weights and statistics wider than x, so each result has the dtype of
// the operand that it follows.
Exprs BatchNorm(const Call& call) {
  DType common = call[0].dtype();
  for (const Expr operand : call.inputs()) {
    if (operand) common = Promote(common, operand.dtype());
  }
  Require(IsFloat(common), "batch_norm takes floats, but x is ", ToString(call[0]),
          ". Cast it first.");
  Exprs operands(call.inputs().begin(), call.inputs().end());
  for (Expr& operand : operands) {
    if (operand) operand = Cast(operand, Promote(common, kFloat32));
  }
  Exprs results =
      NormalizeBatch(Call(call.tracer(), call.op(), operands, call.attrs(), call.output_count()));
  const Expr followed[] = {call[0], call[3], call[4]};
  for (size_t index = 0; index < results.size(); ++index) {
    const DType own = followed[index].dtype();
    results[index] = call.tracer().Convert(results[index], IsFloat(own) ? own : common);
  }
  return results;
}

int64_t ChannelsOf(Expr x) {
  Require(x.rank() >= 2, "x is ", ToString(x), ", but needs the axes [batch, channels, ...].");
  return x.dim(1);
}

// A group's elements are adjacent, so it is a row for layer_norm.
Expr NormalizeGroups(const Call& call, int64_t groups) {
  const Expr x = call[0];
  Expr y = x;
  if (x.size() > 0) {
    const Expr rows = Reshape(x, {x.dim(0) * groups, -1});
    y = Reshape(Apply("layer_norm", {rows}, {{"epsilon", call.Float("epsilon")}}), x.shape());
  }
  return ScaleAndShift(y, PerChannel(call, 1, 1), PerChannel(call, 2, 1));
}

Expr GroupNorm(const Call& call) {
  const int64_t channels = ChannelsOf(call[0]);
  const int64_t groups = call.Int("groups");
  Require(groups > 0 && channels % groups == 0, "cannot split the ", channels, " channels of ",
          ToString(call[0]), " into ", groups, " equal groups.");
  return NormalizeGroups(call, groups);
}

Expr MeanVarianceNorm(const Call& call) {
  const Ints axes = call.IntList("axes");
  const Expr centred = call[0] - Mean(call[0], axes, /*keep_dims=*/true);
  const Expr deviation = Cast(RootOf(MeanOfSquares(centred, axes)), centred.dtype());
  return centred / (deviation + call.Float("epsilon"));
}

// The sum of each `width` neighbours along the axis. Doubling takes log(width) steps.
Expr WindowSums(Expr x, int axis, int64_t width) {
  const int64_t count = x.dim(axis) - width + 1;
  Expr total;
  for (int64_t span = 1; span <= width; span *= 2) {  // x holds sums of `span` neighbours.
    if ((width & span) != 0) {
      const Expr piece = Slice(x, axis, width & (span - 1), count);
      total = total ? total + piece : piece;
    }
    const int64_t pairs = x.dim(axis) - span;
    if (2 * span <= width) x = Slice(x, axis, 0, pairs) + Slice(x, axis, span, pairs);
  }
  return total;
}

Expr LocalResponseNorm(const Call& call) {
  const Expr x = call[0];
  const int axis = x.Axis(call.Int("axis"));
  const int64_t size = call.Int("size");
  Require(size > 0, "size is ", size, ", but a window needs at least one channel.");
  if (x.size() == 0) return x;
  const auto zeros = [&](int64_t count) {
    return FullAlong(x, axis, std::min(count, x.dim(axis) - 1), 0);
  };
  const Expr padded = Concat({zeros((size - 1) / 2), Square(x), zeros(size / 2)}, axis);
  const Expr sums = WindowSums(padded, axis, padded.dim(axis) - x.dim(axis) + 1);
  const Expr base =
      MulAdd(sums, call.Float("alpha") / static_cast<double>(size), call.Float("bias"));
  return x * Pow(base, -call.Float("beta"));
}

}  // namespace

void AddNormsOps(OpRegistry& registry) {
  registry.Add({
      .name = "batch_norm",
      .doc = "(x - mean) / sqrt(variance + epsilon) * scale + bias, with one of each for every "
             "channel along the axis. In training it uses the batch's own mean and biased "
             "variance, and the other outputs are given * momentum + own * (1 - momentum), "
             "where unbiased takes the unbiased variance as PyTorch does. A vector is one "
             "channel. With fewer than least_count values for each channel, it acts as in "
             "inference. The results have the dtypes of x, mean and variance, if those are floats.",
      .inputs = {Untyped("x"), Optional(Weight(Untyped("scale"))),
                 Optional(Weight(Untyped("bias"))), Statistic(Untyped("mean")),
                 Statistic(Untyped("variance"))},
      .outputs = {"y", Optional("running_mean"), Optional("running_variance")},
      .attrs = {{"axis", 1},
                {"epsilon", 1e-5},
                {"training", false},
                {"momentum", 0.9},
                {"unbiased", false},
                {"least_count", 0}},
      .expand = BatchNorm,
      .samples = {"[1,2]{3,5} [2]{2,1} [2]{1,0} [2]{1,2} [2]{4,9} epsilon=0 -> [1,2]{3,1}",
                  "[2,1]{1,5} [1]{2} [1]{1} [1]{1} [1]{2} epsilon=0 training=true momentum=0.75 "
                  "outputs:3 -> [2,1]{-1,3} [1]{1.5} [1]{2.5}",
                  "[2,1]{1,5} _ _ [1]{1} [1]{2} epsilon=0 training=true momentum=0.5 unbiased=true "
                  "outputs:3 -> [2,1]{-1,1} [1]{2} [1]{5}",
                  "[2]{3,5} [1]{2} [1]{1} [1]{1} [1]{4} epsilon=0 -> [2]{3,5}",
                  "[1,1]{5} _ _ [1]{1} [1]{4} epsilon=0 training=true least_count=2 outputs:3 "
                  "-> [1,1]{2} [1]{1} [1]{4}",
                  "[2]{1,5} _ _ [1]{1} [1]{2} epsilon=0 training=true -> [2]{-1,1}",
                  "[2,3,5] [3] [3] [3] [3]~0.5..2", "[2,3,5] _ _ [5] [5]~0.5..2 axis=-1",
                  "[2,3,5] [3] [3] [3] [3]~0.5..2 training=true outputs:3"},
      .rejects = {{"[2,3] [3] [3] [2] [3]", "3 channels"}},
  });
  registry.Add({
      .name = "instance_norm",
      .doc = "group_norm with one channel in each group.",
      .inputs = {"x", Optional(Weight("scale")), Optional(Weight("bias"))},
      .attrs = {{"epsilon", 1e-5}},
      .expand = [](const Call& call) { return NormalizeGroups(call, ChannelsOf(call[0])); },
      .samples = {"[1,2,2]{1,3,8,4} [2]{1,2} [2]{0,1} epsilon=0 -> [1,2,2]{-1,1,3,-1}",
                  "[2,3,2,5] [3] [3]", "[0,3,2]"},
      .rejects = {{"[3]", "[batch, channels, ...]"}},
  });
  registry.Add({
      .name = "group_norm",
      .doc = "Normalises each group of adjacent channels in each sample of x [N, C, ...] as "
             "layer_norm does, then scales and shifts each channel.",
      .inputs = {"x", Optional(Weight("scale")), Optional(Weight("bias"))},
      .attrs = {RequiredAttr("groups", AttrType::kInt), {"epsilon", 1e-5}},
      .expand = GroupNorm,
      .samples = {"[1,4]{1,3,8,4} [4]{1,2,3,4} groups=2 epsilon=0 -> [1,4]{-1,2,3,-4}",
                  "[2,6,3] [6] [6] groups=3"},
      .rejects = {{"[2,6] groups=4", "4 equal groups"}, {"[2,6] groups=0", "0 equal groups"}},
  });
  registry.Add({
      .name = "lrn",
      .doc = "Local response normalisation: x / (bias + alpha / size * s)^beta, where s sums "
             "x^2 from (size - 1) / 2 channels before to size / 2 after.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("size", AttrType::kInt),
                {"alpha", 1e-4},
                {"beta", 0.75},
                {"bias", 1.0},
                {"axis", 1}},
      .expand = LocalResponseNorm,
      .samples = {"[1,3]{1,2,1} size=2 alpha=2 beta=1 bias=3 -> [1,3]{0.125,0.25,0.25}",
                  "[1,4]{1,1,1,2} size=5 alpha=5 beta=1 bias=1 -> "
                  "[1,4]{0.25,0.125,0.125,0.2857142857142857}",
                  "[2,5,3] size=3 alpha=0.5", "[2,3] size=1000000000000 alpha=1e12"},
      .rejects = {{"[2,3] size=0", "at least one channel"}},
  });
  registry.Add({
      .name = "mean_variance_norm",
      .doc = "(x - mean) / (standard deviation + epsilon), over the axes.",
      .inputs = {"x"},
      .attrs = {{"axes", Ints{0, 2, 3}}, {"epsilon", 1e-9}},
      .expand = MeanVarianceNorm,
      .samples = {"[2,2]{1,5,3,1} axes=[1] epsilon=0 -> [2,2]{-1,1,1,-1}", "[2,3,2,2]"},
      .rejects = {{"[2,3]", "no axis 2"}},
  });
}

}  // namespace flatgrad::ops
