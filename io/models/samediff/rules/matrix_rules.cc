// Products, attention, and matrices of ones.
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// The arguments transpose a, b and the result.
Value Product(Translation& t) {
  if (t.Real(1, 0) != 0) Unsupported("with beta");
  const bool transpose_a = t.Flag(0);
  const bool transpose_b = t.Flag(1);
  const Value y = t.Flag(2) ? MatMul(t[1], t[0], !transpose_b, !transpose_a)
                            : MatMul(t[0], t[1], transpose_a, transpose_b);
  return t.Real(0, 1) == 1 ? y : t.Real(0) * y;
}

// Factors and betas, which multiply zeros, then all left matrices and all right ones.
Values BatchedProduct(Translation& t) {
  constexpr int64_t kBlasPlain = 111;
  for (const size_t index : {0, 1}) {
    if (t.Int(index) != 0 && t.Int(index) != kBlasPlain) Unsupported("with a transpose");
  }
  const size_t count = t.output_count();
  t.IfAny(1);
  const Value factors =
      Apply("broadcast_to", {Reshape(t[0], {-1}), t.IntsConstant({static_cast<int64_t>(count)})});
  Values products = SplitEvenly(factors, 0, count);
  for (size_t i = 0; i < count; ++i) products[i] = products[i] * MatMul(t[2 + i], t[2 + count + i]);
  return products;
}

// The arguments are two lists of axes, each after its length.
Value TensorProduct(Translation& t) {
  const size_t count = t.Mode(0, kMaxRank);
  return Apply("tensormmul", t.Inputs(2),
               {{"axes_a", t.IntList(1, count)},
                {"axes_b", t.IntList(count + 2, t.Mode(count + 1, kMaxRank))}});
}

// Versions of libnd4j disagree on what its arguments transpose.
Value Dense(Translation& t) {
  for (size_t index = 0; index < 3; ++index) t.Mode(index, 1, 0);
  return MatMul(t[0], t[1]) + t[2];
}

Value BiasAdd(Translation& t) { return t[0] + AlignTo(t[1], t[0], {t.Bool(0) ? 1 : -1}); }

// Queries, keys and values are [batch, (heads), features, steps], and the mask [batch, key steps].
// The first argument scales the scores. Gives the result and the weights.
Values Attend(const Translation& t, Value queries, Value keys, Value values, Value mask) {
  Value scores = MatMul(keys, queries, /*transpose_a=*/true);
  if (t.Int(0) != 0) scores = scores / Sqrt(CastLike(SizeAt(keys, -2), scores));
  if (mask) scores = scores + 1e9 * (AlignTo(CastLike(mask, scores), scores, {0, -2}) + -1);
  const Value weights = Apply("softmax", {scores}, {{"axis", -2}});
  return {MatMul(values, weights), weights};
}

Values Attention(Translation& t) {
  Values results = Attend(t, t[0], t[1], t[2], t.IfAny(3));
  if (!t.Flag(1)) results.pop_back();
  return results;
}

// Then come three projections [heads, projected, features], and one [heads * projected, out].
Values ProjectedAttention(Translation& t) {
  const auto projected = [&](size_t input) {
    return MatMul(t[3 + input], ExpandDims(t[input], 1));
  };
  Values results = Attend(t, projected(0), projected(1), projected(2), t.IfAny(7));
  const Value joined = Apply("reshape", {Transpose(results[0], {0, 3, 1, 2})},
                             {{"shape", Ints{0, 0, -1}}, {"zero_copies", true}});
  results[0] = Transpose(MatMul(joined, t[6]), {0, 2, 1});
  if (!t.Flag(1)) results.pop_back();
  return results;
}

// Rows, perhaps columns and then the batch's sizes, as inputs or as arguments after an order.
Value Eye(Translation& t) {
  Values lists = t.Has(0) ? t.Inputs(t.input_count()) : Values();
  for (Value& list : lists) list = AsList(list);
  if (lists.empty())
    lists = {t.IntsConstant(t.IntsFrom(t.Int(0) == -'c' || t.Int(0) == -'f' ? 1 : 0))};
  const Value sizes = Concat(lists, 0);
  const Value matrix = Apply("slice", {Concat({sizes, sizes}, 0)}, {{"starts", 0}, {"ends", 2}});
  const Value batch = Apply("slice", {sizes}, {{"starts", 2}, {"ends", kMaxElements}});
  return Apply("matrix_band_part", {Apply("fill", {Concat({batch, matrix}, 0), t.Number(1)})},
               {{"min_lower", 0}, {"max_upper", 0}});
}

// The arguments are rows, columns and the highest diagonal of ones.
Value LowerOnes(Translation& t) {
  const Value ones = Apply("fill", {t.IntsConstant({t.Int(0), t.Int(1, t.Int(0))}), t.Number(1)});
  return Apply("trilu", {ones}, {{"k", t.Int(2, 0)}, {"upper", false}});
}

constexpr CustomRule kCustom[] = {
    {"matmul mmul mMul gemm gemv dot", Product, kLast},
    {"tensormmul tensordot", TensorProduct, kLast},
    {"matrix_determinant", "matrix_determinant"},
    {"xw_plus_b", Dense, kLast},
    {"relu_layer", +[](Translation& t) { return Apply("relu", {Dense(t)}); }},
    {"biasadd bias_add", BiasAdd, kLast},
    {"batched_gemm", BatchedProduct},
    {"dot_product_attention", Attention, kBetween},
    {"multi_head_dot_product_attention", ProjectedAttention, kBetween},

    {"tri", LowerOnes},
    {"eye", Eye},
};

}  // namespace

RuleTable MatrixRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
