// Attention as batched products around one kernel that masks the scores and takes their softmax. In
// float32 that is faster than any kernel which keeps the scores to itself. bfloat16 has such
// kernels.
#include "ops/primitives/attention.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/attention_masks.h"
#include "backends/cuda/code/fused_attention.h"
#include "backends/cuda/code/rows.h"
#include "backends/cuda/lowering/lowerings.h"
#include "ops/primitives/product.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;
using ops::ElementOp;
using primitives::Attention;
using primitives::AttentionBp;

// q k', [bias], [seen] -> the weight of each key, which is 0 if it is hidden. Masks may have
// strides.
struct AttentionWeights {
  Attention rules;

  const char* name() const { return "attention_weights"; }
  Attrs Parameters() const { return rules.Parameters(); }
  ops::Types Infer(ops::TypeSpan inputs) const { return {inputs[0]}; }
};

// a b, a, b -> the same product, without the terms in which a is 0. Only an element that is not
// finite can differ, and only those are computed again. So what is hidden reaches nothing.
struct WithoutZeroTerms {
  const char* name() const { return "without_zero_terms"; }
  ops::Types Infer(ops::TypeSpan inputs) const { return {inputs[0]}; }
};

class Writing {
 public:
  Writing(const Attention& rules, const Ids& inputs, size_t first_mask, const Rewriter& rewriter)
      : rules_(rules), rewriter_(rewriter), builder_(rewriter.builder) {
    const Ids masks(inputs.begin() + first_mask, inputs.end());
    if (!masks.empty() && builder_.TypeOf(masks.back()).dtype == kBool) seen_ = masks.back();
    Ids operands = {builder_.Dense(Multiply(inputs[0], Swapped(inputs[1])))};
    operands.insert(operands.end(), masks.begin(), masks.end());
    weights_ = builder_.Add(AttentionWeights{rules}, operands)[0];
  }

  Id Result(Id v) const { return Mix(weights_, v); }

  // `mean` is that of each query's gains from its keys, by their weights.
  Ids Gradients(Id q, Id k, Id v, Id upstream, Id mean) const {
    const Shape scores = builder_.TypeOf(weights_).shape;
    const Id zero = builder_.Broadcast(Number(0), scores);
    const Id gain = rewriter_.Element(ElementOp::kSubtract, Multiply(upstream, Swapped(v)), mean);
    // The inner link keeps a zero upstream from a weight that is NaN, and the outer a hidden key
    // from a gain that is.
    const Id sized = builder_.Element(ElementOp::kChain, {gain, weights_});
    const Id is_weightless = builder_.Emit(
        {ops::Form::kElement, {weights_, zero}, {}, static_cast<uint8_t>(ElementOp::kEqual)},
        {{kBool, scores}})[0];
    const Id d_scores = Select(is_weightless, zero, sized);
    const Id d_products = rules_.fill && seen_ ? Select(*seen_, d_scores, zero) : d_scores;
    const auto scaled = [&](Id x) {
      return rewriter_.Element(ElementOp::kMultiply, x, Number(rules_.scale));
    };
    return {scaled(Mix(d_products, k)), scaled(Mix(Swapped(d_products), q)),
            Mix(Swapped(weights_), upstream), d_scores};
  }

 private:
  Id Number(double value) const {
    return builder_.Constant(Tensor::Scalar(builder_.TypeOf(weights_).dtype, value));
  }
  Id Select(Id condition, Id yes, Id no) const {
    return builder_.Emit(
        {ops::Form::kElement, {condition, yes, no}, {}, static_cast<uint8_t>(ElementOp::kSelect)},
        {builder_.TypeOf(yes)})[0];
  }
  Id Swapped(Id x) const {
    Ints order = Iota(std::ssize(builder_.TypeOf(x).shape));
    std::swap(order.end()[-2], order.back());
    return builder_.Transpose(x, order);
  }
  Id Multiply(Id a, Id b) const {
    return builder_.Apply(ops::Primitive::Of(primitives::Product()), {a, b})[0];
  }
  Id Mix(Id weights, Id values) const {
    const Id product = Multiply(weights, values);
    if (!rules_.causal && (!seen_ || rules_.fill)) return product;
    return builder_.Add(WithoutZeroTerms(), {builder_.Dense(product), weights, values})[0];
  }

  const Attention& rules_;
  const Rewriter& rewriter_;
  runtime::ProgramBuilder& builder_;
  std::optional<Id> seen_;
  Id weights_;
};

// The `narrow` inputs as the fused kernels take them, then `more`, and then the masks.
Ids FusedOperands(const Ids& inputs, IntSpan narrow, const Ids& more, size_t first_mask,
                  const Rewriter& rewriter) {
  Ids operands;
  for (const int64_t index : narrow) operands.push_back(AsHeadRows(inputs[index], rewriter));
  for (const Id other : more) operands.push_back(rewriter.Aligned(other));
  operands.insert(operands.end(), inputs.begin() + first_mask, inputs.end());
  return operands;
}

// Unless it is fused, the partner finds the weights again as a repeat, and so needs nothing kept.
Ids Rewrite(const Attention& rules, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  if (CanFuseAttention(inputs, rewriter)) {
    return builder.Add(FusedAttention{FusedAttention::kForward, rules},
                       FusedOperands(inputs, {0, 1, 2}, {}, 3, rewriter));
  }
  const TensorType kept = Attention::PerQuery(builder.TypeOf(inputs[0]), 2);
  return {Writing(rules, inputs, 3, rewriter).Result(inputs[2]),
          builder.Broadcast(builder.Constant(Tensor::Scalar(kept.dtype, 0)), kept.shape)};
}

// Lines that nothing reads never run, so the scores are stored only if the bias wants its gradient.
Ids RewritePartner(const AttentionBp& partner, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  const Id mean =
      builder.Reduce(ops::ReduceOp::kSum, rewriter.Element(ElementOp::kChain, inputs[4], inputs[3]),
                     {std::ssize(builder.TypeOf(inputs[0]).shape) - 1});
  Ids written = Writing(partner.forward, inputs, 6, rewriter)
                    .Gradients(inputs[0], inputs[1], inputs[2], inputs[4], mean);
  if (!CanFuseAttention(inputs, rewriter)) return written;
  const Ids operands = FusedOperands(inputs, {0, 1, 2, 4}, {inputs[5], mean}, 6, rewriter);
  const Ids of_keys = builder.Add(FusedAttention{FusedAttention::kKeys, partner.forward}, operands);
  return {builder.Add(FusedAttention{FusedAttention::kQueries, partner.forward}, operands)[0],
          of_keys[0], of_keys[1], written[3]};
}

void LowerWeights(const AttentionWeights& weights, Emission& emission) {
  const Layout& scores = emission.input(0);
  const int64_t axes = std::ssize(scores.shape) - 1;
  AddRows(emission, scores.shape.back(), [&](PieceWriter& writer) {
    const std::string coordinates =
        Coordinates(writer, "row.columns > 0 ? row.index : 0", scores.shape, Iota(axes));
    const MaskText masks(weights.rules, emission, 1, writer);
    return Substitute(
        "$0const Index query = i$1;\n$2row.AttentionWeights<$3>($4, [&](Index key, $5 x) { return "
        "$6; },\n"
        "[&](Index key) { return $7$8; }",
        coordinates, axes - 1, masks.declarations, weights.rules.zero_if_blind,
        emission.Reads(writer, 0), TypeName(scores.dtype), masks.score,
        weights.rules.causal ? "key > query || " : "", masks.hides);
  });
}

constexpr char kComputeAgain[] = R"(
auto sum = $0[at];
if (isfinite(sum)) return {sum};
$1const auto a = $2 + $3;
const auto b = $4 + $5;
sum = 0;
for (Index step = 0; step < $6 && sum == sum; ++step) sum += ChainOf(a[step * $7], b[step * $8]);
return {sum};)";

void LowerWithoutZeroTerms(const WithoutZeroTerms& /*product*/, Emission& emission) {
  const Shape& shape = emission.output(0).shape;
  Ints a = emission.input(1).strides;
  Ints b = emission.input(2).strides;
  const int64_t a_step = std::exchange(a.back(), 0);
  const int64_t b_step = std::exchange(b.end()[-2], 0);
  emission.AddMap(1, [&](PieceWriter& writer) {
    return Substitute(kComputeAgain, emission.Reads(writer, 0),
                      Coordinates(writer, "at", shape, Iota(std::ssize(shape))),
                      emission.Reads(writer, 1), Offset(writer, a), emission.Reads(writer, 2),
                      Offset(writer, b), writer.Size(emission.input(1).shape.back()),
                      writer.Size(a_step), writer.Size(b_step));
  });
}

}  // namespace

void AddAttentionLowerings(Lowerings& lowerings) {
  lowerings.Add<Attention>({TakesWideFloats, Rewrite});
  lowerings.Add<AttentionBp>({TakesWideFloats, RewritePartner});
  lowerings.Add<FusedAttention>({.lower = LowerFusedAttention});
  lowerings.Add<AttentionWeights>({.lower = LowerWeights});
  lowerings.Add<WithoutZeroTerms>({.lower = LowerWithoutZeroTerms});
}

}  // namespace flatgrad::cuda
