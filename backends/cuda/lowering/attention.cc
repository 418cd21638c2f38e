// Attention as batched products around one kernel that masks the scores and takes their softmax. In
// float32 that is faster than any kernel which keeps the scores to itself, and needs no atomics.
#include "ops/primitives/attention.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/rows.h"
#include "backends/cuda/lowering/lowerings.h"
#include "ops/primitives/product.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;
using ops::ElementOp;
using primitives::Attention;
using primitives::AttentionBp;

// q k', [bias], [seen] -> the weight of each key, which is 0 if it is hidden. Masks may have strides.
struct AttentionWeights {
  Attention rules;

  const char* name() const { return "attention_weights"; }
  Attrs Parameters() const { return rules.Parameters(); }
  ops::Types Infer(ops::TypeSpan inputs) const { return {inputs[0]}; }
};

// a b, a, b -> the same product, without the terms in which a is 0. Only an element that is not finite
// can differ, and only those are computed again. So what is hidden reaches nothing.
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

  Ids Gradients(Id q, Id k, Id v, Id y, Id upstream) const {
    const Shape scores = builder_.TypeOf(weights_).shape;
    const Id zero = builder_.Broadcast(Number(0), scores);
    const Id mean = builder_.Reduce(ops::ReduceOp::kSum, rewriter_.Element(ElementOp::kChain, upstream, y),
                                    {std::ssize(scores) - 1});
    const Id gain = rewriter_.Element(ElementOp::kSubtract, Multiply(upstream, Swapped(v)), mean);
    // The inner link keeps a zero upstream from a weight that is NaN, and the outer a hidden key from
    // a gain that is.
    const Id sized = builder_.Element(ElementOp::kChain, {gain, weights_});
    const Id is_weightless = builder_.Emit({ops::Form::kElement, {weights_, zero}, {}, static_cast<uint8_t>(ElementOp::kEqual)},
                                           {{kBool, scores}})[0];
    const Id d_scores = Select(is_weightless, zero, sized);
    const Id d_products = rules_.fill && seen_ ? Select(*seen_, d_scores, zero) : d_scores;
    const auto scaled = [&](Id x) { return rewriter_.Element(ElementOp::kMultiply, x, Number(rules_.scale)); };
    return {scaled(Mix(d_products, k)), scaled(Mix(Swapped(d_products), q)), Mix(Swapped(weights_), upstream), d_scores};
  }

 private:
  Id Number(double value) const { return builder_.Constant(Tensor::Scalar(builder_.TypeOf(weights_).dtype, value)); }
  Id Select(Id condition, Id yes, Id no) const {
    return builder_.Emit({ops::Form::kElement, {condition, yes, no}, {}, static_cast<uint8_t>(ElementOp::kSelect)},
                         {builder_.TypeOf(yes)})[0];
  }
  Id Swapped(Id x) const {
    Ints order = Iota(std::ssize(builder_.TypeOf(x).shape));
    std::swap(order.end()[-2], order.back());
    return builder_.Transpose(x, order);
  }
  Id Multiply(Id a, Id b) const { return builder_.Apply(ops::Primitive::Of(primitives::Product()), {a, b})[0]; }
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

// The partner finds the weights again, as a repeat, and so needs nothing kept.
Ids Rewrite(const Attention& rules, Ids inputs, const Rewriter& rewriter) {
  const TensorType kept = Attention::PerQuery(rewriter.builder.TypeOf(inputs[0]), 2);
  return {Writing(rules, inputs, 3, rewriter).Result(inputs[2]),
          rewriter.builder.Broadcast(rewriter.builder.Constant(Tensor::Scalar(kept.dtype, 0)), kept.shape)};
}

Ids RewritePartner(const AttentionBp& partner, Ids inputs, const Rewriter& rewriter) {
  return Writing(partner.forward, inputs, 6, rewriter).Gradients(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4]);
}

void LowerWeights(const AttentionWeights& weights, Emission& emission) {
  const Attention& rules = weights.rules;
  const Layout& scores = emission.input(0);
  const int64_t axes = std::ssize(scores.shape) - 1;
  AddRows(emission, scores.shape.back(), [&](PieceWriter& writer) {
    std::string text = Coordinates(writer, "row.columns > 0 ? row.index : 0", scores.shape, Iota(axes));
    std::string score = "x * " + writer.Number(rules.scale, scores.dtype);
    std::string bias;
    std::string hides = rules.causal ? absl::StrCat("key > i", axes - 1) : "false";
    for (size_t index = 1; index < emission.input_count(); ++index) {
      const Layout& mask = emission.input(index);
      absl::SubstituteAndAppend(&text, "const auto mask$0 = $1 + $2;\n", index, emission.Reads(writer, index),
                                Offset(writer, IntSpan(mask.strides).first(axes)));
      const std::string element = Substitute("mask$0[key * $1]", index, writer.Size(mask.strides.back()));
      if (mask.dtype != kBool) {
        bias = " + " + element;
      } else if (rules.fill) {
        score = Substitute("($0 ? $1 : $2)", element, score, writer.Number(*rules.fill, scores.dtype));
      } else {
        hides += " || !" + element;
      }
    }
    return text + Substitute("row.AttentionWeights<$0>($1, [&](Index key, $2 x) { return $3; }, [&](Index key) { return $4; }",
                             rules.zero_if_blind, emission.Reads(writer, 0), TypeName(scores.dtype), score + bias, hides);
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
    return Substitute(kComputeAgain, emission.Reads(writer, 0), Coordinates(writer, "at", shape, Iota(std::ssize(shape))),
                      emission.Reads(writer, 1), Offset(writer, a), emission.Reads(writer, 2), Offset(writer, b),
                      writer.Size(emission.input(1).shape.back()), writer.Size(a_step), writer.Size(b_step));
  });
}

}  // namespace

void AddAttentionLowerings(Lowerings& lowerings) {
  lowerings.Add<Attention>({TakesWideFloats, Rewrite});
  lowerings.Add<AttentionBp>({TakesWideFloats, RewritePartner});
  lowerings.Add<AttentionWeights>({.lower = LowerWeights});
  lowerings.Add<WithoutZeroTerms>({.lower = LowerWithoutZeroTerms});
}

}  // namespace flatgrad::cuda
