#include "runtime/execute/mapping/primitive_rules.h"

#include <algorithm>

#include "graph/elements.h"
#include "ops/language/emit.h"
#include "ops/primitives/attention.h"
#include "ops/primitives/bilinear.h"
#include "ops/primitives/blend.h"
#include "ops/primitives/border.h"
#include "ops/primitives/checks.h"
#include "ops/primitives/convolution.h"
#include "ops/primitives/copy_bits.h"
#include "ops/primitives/ctc.h"
#include "ops/primitives/delta_rule.h"
#include "ops/primitives/elimination.h"
#include "ops/primitives/factorise.h"
#include "ops/primitives/fold.h"
#include "ops/primitives/fourier.h"
#include "ops/primitives/indexed.h"
#include "ops/primitives/mix_pairs.h"
#include "ops/primitives/order.h"
#include "ops/primitives/pooling.h"
#include "ops/primitives/product.h"
#include "ops/primitives/quantize.h"
#include "ops/primitives/recurrence.h"
#include "ops/primitives/resample.h"
#include "ops/primitives/row_norm.h"
#include "ops/primitives/scan.h"
#include "ops/primitives/select_place.h"
#include "ops/primitives/softmax.h"
#include "ops/primitives/special.h"

namespace flatgrad::runtime {
namespace {

using ops::ElementOp;
using ops::Expr;
using ops::Exprs;
using namespace primitives;  // NOLINT(google-build-using-namespace): the table names most of them.

// Where the items go in an operand, if they do not join one of its axes.
constexpr int kInFront = -1;  // It takes any leading axes.
constexpr int kShared = -2;   // Nowhere, so it must be the same for all.

// The items become the outer part of `axis`.
Expr JoinItems(Batched x, int axis, int64_t count) {
  const Expr stack = AsStack(x, count);
  if (axis == kInFront) return stack;
  Shape shape(stack.shape().begin() + 1, stack.shape().end());
  shape[axis] *= count;
  return EmitReshape(EmitTranspose(stack, WithAxisMoved(Iota(stack.rank()), 0, axis)), shape);
}

// The way back.
Expr PartItems(Expr joined, int axis, const TensorType& item, int64_t count) {
  if (axis == kInFront || item.size() == 0) axis = 0;
  Shape shape = item.shape;
  shape.insert(shape.begin() + axis, count);
  return EmitTranspose(EmitReshape(joined, shape), WithAxisMoved(Iota(std::ssize(shape)), axis, 0));
}

// Emits `wider` once, with the items on the given axis of each operand and result. The last of a
// list stands for all further ones. Nothing if an operand that must be shared is not.
Exprs Along(const PrimitiveUse& use, std::shared_ptr<const ops::Primitive> wider,
            IntSpan operand_axes, IntSpan result_axes) {
  const auto nth = [](IntSpan axes, size_t n) {
    return static_cast<int>(axes[std::min(n, axes.size() - 1)]);
  };
  Exprs operands;
  for (const Batched& x : use.operands) {
    const int axis = nth(operand_axes, operands.size());
    if (axis == kShared && x.is_stack) return {};
    operands.push_back(axis == kShared ? x.value : JoinItems(x, axis, use.count));
  }
  Exprs results = EmitPrimitive(std::move(wider), operands);
  for (size_t n = 0; n < results.size(); ++n)
    results[n] = PartItems(results[n], nth(result_axes, n), use.results[n], use.count);
  return results;
}

// For a primitive whose parameters do not count its rows, and whose results have those first.
template <int64_t... kAxes>
Exprs On(const PrimitiveUse& use) {
  return Along(use, use.primitive, {kAxes...}, {0});
}

Expr Flip(Expr x) {
  return EmitTranspose(x, WithAxisMoved(Iota(x.rank()), x.rank() - 1, x.rank() - 2));
}

Exprs OfProduct(const PrimitiveUse& use) {
  const auto factor = [&](const Batched& x) {
    return x.is_stack ? WithItemRank(x.value, static_cast<int>(use.results[0].shape.size()))
                      : x.value;
  };
  const Expr a = factor(use.operands[0]);
  const Expr b = factor(use.operands[1]);
  // One sample's gradient of a matrix is a column times a row, which has nothing to sum.
  if (a.dim(-1) == 1) return {EmitElement(ElementOp::kMultiply, {a, b})};
  // One matrix times many columns is a single product, with the columns as its rows.
  if (b.dim(-1) == 1 && ElementCount(BatchOf(a.shape())) == 1)
    return {Flip(EmitPrimitive(use.primitive, {Flip(b), Flip(a)})[0])};
  return EmitPrimitive(use.primitive, {a, b});
}

// A shared table is not copied: all items' indices are one list.
Exprs OfTake(const PrimitiveUse& use) {
  return use.operands[0].is_stack ? On<0>(use) : Along(use, use.primitive, {kShared, 2}, {2});
}

Exprs OfActiveSteps(const PrimitiveUse& use) { return Along(use, use.primitive, {0}, {1}); }

// With shared weights the items are more images, and otherwise they are groups of channels.
Exprs OfConvolution(const PrimitiveUse& use) {
  Convolution wider = use.primitive->as<Convolution>();
  const int64_t channels = std::ssize(use.results[0].shape) - 1;
  if (wider.pass == ConvPass::kWeightGradient) {
    const bool shares_images = !use.operands[0].is_stack && wider.shape.groups == 1;
    (shares_images ? wider.shape.out_channels : wider.shape.groups) *= use.count;
    return Along(use, ops::Primitive::Of(wider), {shares_images ? kShared : channels, channels},
                 {0});
  }
  if (use.operands[1].is_stack) {
    wider.shape.groups *= use.count;
    return Along(use, ops::Primitive::Of(wider), {channels, 0}, {channels});
  }
  wider.shape.batch *= use.count;
  return Along(use, ops::Primitive::Of(wider), {0, kShared}, {0});
}

// The primitive sums the gradients of the scale and the bias over all rows, so each item's are
// summed apart from it.
Exprs OfRowNormBp(const PrimitiveUse& use) {
  const std::vector<Batched>& in = use.operands;
  const bool is_affine = in.size() > 3;
  if (is_affine && in[3].is_stack) return {};
  const Expr upstream = AsStack(in[2], use.count);
  Exprs operands = {AsStack(in[0], use.count), JoinItems(in[1], 0, use.count), upstream};
  if (is_affine) operands.push_back(in[3].value);
  Exprs results = {EmitPrimitive(use.primitive, operands)[0]};
  if (!is_affine) return results;
  const RowNorm& norm = use.primitive->as<RowNormBp>().forward;
  const Expr normalised = ops::Emit(norm, {in[0].value})[0];
  for (const Expr terms : {EmitElement(ElementOp::kChain, {upstream, normalised}), upstream}) {
    const Expr rows =
        EmitReshape(terms, {use.count, use.results[0].size() / norm.columns, norm.columns});
    results.push_back(EmitReshape(EmitReduce(ops::ReduceOp::kSum, rows, {1}),
                                  Stacked(use.results[1], use.count).shape));
  }
  return results;
}

// `axes` are those of every operand that the pass may have.
template <typename Pass>
Exprs OfRecurrence(const PrimitiveUse& use, IntSpan axes, IntSpan result_axes) {
  Pass wider = use.primitive->as<Pass>();
  wider.shape.batch *= use.count;
  Ints present;
  for (size_t operand = 0; operand < wider.places.size(); ++operand) {
    if (wider.places[operand] >= 0) present.push_back(axes[operand]);
  }
  return Along(use, ops::Primitive::Of(wider), present, result_axes);
}

Exprs OfForwardRecurrence(const PrimitiveUse& use) {
  return OfRecurrence<Recurrence>(use, {1, kShared, kShared, kShared, 0, 0, kShared, 1}, {1});
}

Exprs OfBackwardRecurrence(const PrimitiveUse& use) {
  return OfRecurrence<RecurrenceBp>(use, {kShared, 1, 1, 1, 1, 1, 0, 0, kShared}, {1, 1, 0});
}

struct Rule {
  const std::type_info& kind;
  Exprs (*emit)(const PrimitiveUse&);  // It may give nothing.
};

constexpr Rule kRules[] = {
    {typeid(ActiveSteps), OfActiveSteps},
    {typeid(AddBorder), On<0>},
    {typeid(Assert), On<kInFront>},
    {typeid(Attention), On<kInFront>},
    {typeid(AttentionBp), On<kInFront>},
    {typeid(Bilinear), On<0>},
    {typeid(Bisect), On<0>},
    {typeid(Blend), On<0>},
    {typeid(CheckLabels), On<kInFront>},
    {typeid(CheckRange), On<kInFront>},
    {typeid(Convolution), OfConvolution},
    {typeid(CopyBits), On<kInFront>},
    {typeid(CrossEntropy), On<kInFront>},
    {typeid(CrossEntropyBp), On<kInFront, kInFront, 0, kInFront>},
    {typeid(Ctc), On<0>},
    {typeid(DeltaRule), On<0>},
    {typeid(DeltaRuleBp), On<0>},
    {typeid(Eliminate), On<0>},
    {typeid(Factorise), On<kInFront>},
    {typeid(FlattenIndices), On<kInFront>},
    {typeid(Fold), On<0>},
    {typeid(Fourier), On<0>},
    {typeid(MixPairs), On<kInFront>},
    {typeid(Pooling), On<0>},
    {typeid(Product), OfProduct},
    {typeid(Put), On<0>},
    {typeid(PutFactors), On<0>},
    {typeid(Quantize), On<kInFront, kShared>},
    {typeid(Rank), On<0>},
    {typeid(Recurrence), OfForwardRecurrence},
    {typeid(RecurrenceBp), OfBackwardRecurrence},
    {typeid(Resample), On<0>},
    {typeid(RowNorm), On<kInFront, kShared>},
    {typeid(RowNormBp), OfRowNormBp},
    {typeid(Scan), On<0>},
    {typeid(SelectPlace), On<0>},
    {typeid(Softmax), On<kInFront>},
    {typeid(SoftmaxBp), On<kInFront>},
    {typeid(Special), On<kInFront>},
    {typeid(Take), OfTake},
};

Exprs ItemByItem(const PrimitiveUse& use) {
  std::vector<Exprs> items(use.results.size());
  for (int64_t item = 0; item < use.count; ++item) {
    Exprs operands;
    for (const Batched& x : use.operands) operands.push_back(ItemOf(x, item));
    const Exprs results = EmitPrimitive(use.primitive, operands);
    for (size_t n = 0; n < items.size(); ++n) items[n].push_back(results[n]);
  }
  Exprs stacks;
  for (const Exprs& each : items) stacks.push_back(Stack(each));
  return stacks;
}

}  // namespace

Exprs EmitForAllItems(const PrimitiveUse& use) {
  for (const Rule& rule : kRules) {
    if (use.primitive->kind() != rule.kind) continue;
    if (Exprs stacks = rule.emit(use); !stacks.empty()) return stacks;
  }
  return ItemByItem(use);
}

}  // namespace flatgrad::runtime
