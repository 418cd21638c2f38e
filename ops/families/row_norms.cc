// Normalisations over the trailing axes, which have fused primitives.
#include <algorithm>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/row_norm.h"
#include "ops/support/squares.h"

namespace flatgrad::ops {
namespace {

// The shape of one row: x's sizes from `axis` on. Also checks the scale and bias.
Shape RowShape(const Call& call) {
  const Expr x = call[0];
  Shape row(x.shape().begin() + x.Axis(call.Int("axis")), x.shape().end());
  for (const int index : {1, 2}) {
    if (call[index] && BroadcastShapes(call[index].shape(), x.shape()) != x.shape()) {
      Refuse("the ", index == 1 ? "scale" : "bias", " is ", ToString(call[index]),
             ", which does not broadcast to x: ", ToString(x), ". Its usual shape is ",
             flatgrad::ToString(row), ", that of the normalised axes.");
    }
  }
  return row;
}

// y, the mean and the inverse deviation; y alone if not centred.
template <bool kCentred>
Exprs Normalize(const Call& call) {
  Ints axes = Iota(call[0].rank());
  axes.erase(axes.begin(), axes.end() - RowShape(call).size());
  const Expr mean = kCentred ? Mean(call[0], axes, /*keep_dims=*/true) : Expr();
  const Expr centred = kCentred ? call[0] - mean : call[0];
  const Expr inverse_deviation =
      Cast(1 / Sqrt(MeanOfSquares(centred, axes) + call.Float("epsilon")), centred.dtype());
  Expr y = centred * inverse_deviation;
  if (call[1]) y = y * call[1];
  if (call[2]) y = y + call[2];
  return kCentred ? Exprs{y, mean, inverse_deviation} : Exprs{y};
}

// One use of the forward primitive.
struct Fused {
  primitives::RowNorm norm;
  Expr scale;  // In the shape of a row, if the op has a scale or a bias.
  Expr y;
  Expr moments;
};

// Nothing unless the back end has it, and the scale and bias are the same for every row.
std::optional<Fused> Fuse(const Call& call, bool centred) {
  const Expr x = call[0];
  const Shape row = RowShape(call);
  const primitives::RowNorm norm = {ElementCount(row), centred, call.Float("epsilon")};
  if (!Supports(norm, x) || x.size() == 0) return std::nullopt;
  Shape one_row(x.rank() - row.size(), 1);
  one_row.insert(one_row.end(), row.begin(), row.end());
  Exprs operands = {x};
  for (int index = 1; index <= 2 && (call[1] || call[2]); ++index) {
    const Expr given = call[index] ? call[index] : Scalar(x, index == 1 ? 1 : 0);
    if (BroadcastShapes(given.shape(), one_row) != one_row) return std::nullopt;
    operands.push_back(BroadcastTo(given, one_row));
  }
  const Exprs outputs = Emit(norm, operands);
  return Fused{norm, operands.size() > 1 ? operands[1] : Expr(), outputs[0], outputs[1]};
}

template <bool kCentred>
Exprs FastNormalize(const Call& call) {
  const std::optional<Fused> fused = Fuse(call, kCentred);
  if (!fused) return {};
  if (!kCentred) return {fused->y};
  Shape kept = call[0].shape();
  std::fill(kept.begin() + call[0].Axis(call.Int("axis")), kept.end(), 1);
  const auto moment = [&](int index) { return Reshape(Slice(fused->moments, 1, index, 1), kept); };
  return {fused->y, moment(0) + moment(1), moment(2)};
}

template <bool kCentred>
Exprs FastNormalizeBp(const Backward& b) {
  if (kCentred && (b.HasUpstream(1) || b.HasUpstream(2))) return {};
  const std::optional<Fused> fused = Fuse(b, kCentred);
  if (!fused) return {};
  Exprs operands = {b[0], fused->moments, b.upstream()};
  if (fused->scale) operands.push_back(fused->scale);
  return Emit(primitives::RowNormBp{fused->norm}, operands);
}

}  // namespace

void AddRowNormsOps(OpRegistry& registry) {
  registry.Add({
      .name = "layer_norm",
      .doc = "(x - mean) / sqrt(variance + epsilon) * scale + bias, with the mean and the "
             "biased variance taken over the axes from `axis` on.",
      .inputs = {"x", Optional(Weight("scale")), Optional(Weight("bias"))},
      .outputs = {"y", Optional("mean"), Optional("inverse_deviation")},
      .attrs = {{"axis", -1}, {"epsilon", 1e-5}},
      .expand = Normalize<true>,
      .fast = FastNormalize<true>,
      .fast_bp = FastNormalizeBp<true>,
      .samples = {"[2]{1,5} [2]{2,3} [2]{1,1} epsilon=0 outputs:3 -> [2]{-1,4} [1]{3} [1]{0.5}",
                  "[3,19] [19] [19]", "[2,3,4] [3,4] [4] axis=1", "[3,7]", "[3,7] _ [7]",
                  "[3,7] [3,1]", "[3,7] [7] outputs:3", "[0,4] [4] [4]"},
      .rejects = {{"[2,3] [2]", "does not broadcast"}, {"[2,3] axis=2", "no axis 2"}},
  });
  registry.Add({
      .name = "rms_norm",
      .doc = "x / sqrt(mean(x^2) + epsilon) * scale, over the axes from `axis` on.",
      .inputs = {"x", Optional(Weight("scale"))},
      .attrs = {{"axis", -1}, {"epsilon", 1e-5}},
      .expand = Normalize<false>,
      .fast = FastNormalize<false>,
      .fast_bp = FastNormalizeBp<false>,
      .samples = {"[2]{1,7} [2]{5,10} epsilon=0 -> [2]{1,14}", "[3,19] [19]", "[2,3,4] axis=1"},
      .rejects = {{"[2,3] [2]", "does not broadcast"}},
  });
}

}  // namespace flatgrad::ops
