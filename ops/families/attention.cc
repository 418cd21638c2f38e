// Scaled dot-product attention.
#include "backends/cpu/kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/memory.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/primitive.h"
#include "ops/support/masks.h"

namespace flatgrad::ops {
namespace {

struct Operands {
  Expr q, k, v;
  Expr mask;    // Bool or in q's dtype, if there is one.
  Shape heads;  // The leading axes of all four, broadcast.
  double scale;
  bool causal;

  Shape ShapeOf(int64_t rows, int64_t columns) const {
    Shape shape = heads;
    shape.insert(shape.end(), {rows, columns});
    CheckShape(shape);
    return shape;
  }
};

std::string Describe(const Call& call) {
  return absl::StrCat("q: ", ToString(call[0]), ", k: ", ToString(call[1]),
                      ", v: ", ToString(call[2]), call[3] ? ", mask: " + ToString(call[3]) : "");
}

Expr CheckedMask(const Call& call) {
  Expr mask = call[3];
  if (!mask) return mask;
  if (IsInteger(mask.dtype())) {
    Refuse("mask is ", ToString(mask),
           ". Cast it to bool, where true attends, or to a float that is added to the scores.");
  }
  while (mask.rank() < 2) mask = ExpandDims(mask, 0);
  const Shape scores = {call[0].dim(-2), call[1].dim(-2)};
  if (BroadcastShapes({mask.dim(-2), mask.dim(-1)}, scores) != scores) {
    Refuse("the mask must broadcast to [..., ", scores[0], " queries, ", scores[1],
           " keys], but there are ", Describe(call), ".");
  }
  return mask.dtype() == kBool ? mask : Cast(mask, call[0].dtype());
}

Operands CheckOperands(const Call& call) {
  Operands x = {call[0], call[1], call[2]};
  if (x.q.rank() < 2 || x.k.rank() < 2 || x.v.rank() < 2 || x.q.dim(-1) != x.k.dim(-1) ||
      x.k.dim(-2) != x.v.dim(-2)) {
    Refuse("expected q [..., L, D], k [..., S, D] and v [..., S, Dv], but there are ",
           Describe(call), ".");
  }
  x.mask = CheckedMask(call);
  for (const Expr operand : {x.q, x.k, x.v, x.mask}) {
    if (!operand) continue;
    const std::optional<Shape> heads =
        BroadcastShapes(x.heads, IntSpan(operand.shape()).first(operand.rank() - 2));
    if (!heads) {
      Refuse("the leading axes do not broadcast in ", Describe(call),
             ". For grouped heads, reshape q to [..., groups, heads in a group, L, D], and give k "
             "and v a 1 there.");
    }
    x.heads = *heads;
  }
  x.scale =
      call.Has("scale") ? call.Float("scale") : 1 / std::sqrt(std::max<int64_t>(x.q.dim(-1), 1));
  x.causal = call.Bool("causal");
  return x;
}

Expr Attention(const Call& call) {
  const Operands x = CheckOperands(call);
  const TensorType result = {x.q.dtype(), x.ShapeOf(x.q.dim(-2), x.v.dim(-1))};
  if (result.size() == 0 || x.k.dim(-2) == 0) return Full(x.q, result, 0);
  Expr mask = x.mask;
  if (x.causal) {
    const Expr query = ExpandDims(Arange(x.q, x.q.dim(-2)), 1);
    mask = Restricted(mask, Arange(x.k, x.k.dim(-2)) <= query);
  }
  const Expr keys = WithoutUnseenRows(x.k, mask);
  const Expr scores = Masked(MatMul(x.q, SwapAxes(keys, -1, -2)) * x.scale, mask);
  return MatMul(x.mask ? SoftmaxOrZeros(scores) : Softmax(scores, -1),
                WithoutUnseenRows(x.v, mask));
}

// The kernels take every operand broadcast to all the heads, and the mask, if any, last. A result
// is written with its axes in the order that an attribute gives, and read through that transpose.

kernels::HeadSteps StepsOf(IntSpan strides) {
  return {{strides.begin(), strides.end() - 2}, {strides.end()[-2], strides.back()}};
}

kernels::HeadSteps ResultSteps(const KernelSpec& spec, int index, const char* order_name) {
  const Ints order = spec.attrs.at(order_name).AsInts();
  return StepsOf(
      Permuted(DenseStrides(IntSpan(spec.outputs[index].shape).last(order.size())), order));
}

kernels::AttentionShape ShapeOf(const KernelSpec& spec, size_t mask_index) {
  const Shape& q = spec.inputs[0].shape;
  kernels::AttentionShape shape = {.heads = {q.begin(), q.end() - 2},
                                   .queries = q.end()[-2],
                                   .keys = spec.inputs[1].shape.end()[-2],
                                   .depth = q.back(),
                                   .value_depth = spec.inputs[2].shape.back(),
                                   .scale = static_cast<float>(spec.attrs.at("scale").AsFloat()),
                                   .causal = spec.attrs.at("causal").AsBool(),
                                   .mask_kind = kernels::MaskKind::kNone,
                                   .q = StepsOf(spec.inputs[0].strides),
                                   .k = StepsOf(spec.inputs[1].strides),
                                   .v = StepsOf(spec.inputs[2].strides)};
  if (mask_index < spec.inputs.size()) {
    const Layout& mask = spec.inputs[mask_index];
    shape.mask_kind = mask.dtype == kBool ? kernels::MaskKind::kBool : kernels::MaskKind::kAdditive;
    shape.mask = StepsOf(mask.strides);
  }
  return shape;
}

kernels::AttentionOperands OperandsOf(const KernelCall& call, bool has_mask, int mask_index) {
  return {call.input<float>(0), call.input<float>(1), call.input<float>(2),
          has_mask ? call.inputs[mask_index] : nullptr};
}

// (q, k, v, mask) -> (y, softmax rows)
Kernel MakeForward(const KernelSpec& spec) {
  kernels::AttentionShape shape = ShapeOf(spec, 3);
  shape.y = ResultSteps(spec, 0, "y_order");
  const kernels::Attention attention(std::move(shape));
  return {.run =
              [attention, has_mask = spec.inputs.size() > 3](const KernelCall& call) {
                std::byte* y = call.outputs[0] != nullptr ? call.outputs[0] : call.scratch;
                attention.Forward(OperandsOf(call, has_mask, 3), reinterpret_cast<float*>(y),
                                  call.output<kernels::SoftmaxRow>(1), call.workers);
              },
          .scratch_bytes = spec.wanted[0] ? 0 : RoundUp(spec.outputs[0].bytes(), kAlignmentBytes),
          .thread_scratch_bytes = attention.thread_scratch_bytes(false),
          .flops = attention.flops(false),
          .splits = true};
}

// (q, k, v, y, upstream, softmax rows, mask) -> (partial sums of dq, dk, dv, d_mask)
Kernel MakeBackward(const KernelSpec& spec) {
  kernels::AttentionShape shape = ShapeOf(spec, 6);
  shape.y = StepsOf(spec.inputs[3].strides);
  shape.upstream = StepsOf(spec.inputs[4].strides);
  shape.dq = ResultSteps(spec, 0, "dq_order");
  shape.dk = ResultSteps(spec, 1, "dk_order");
  shape.dv = ResultSteps(spec, 2, "dv_order");
  const kernels::Attention attention(std::move(shape));
  return {.run =
              [attention, has_mask = spec.inputs.size() > 6](const KernelCall& call) {
                attention.Backward(OperandsOf(call, has_mask, 6), call.input<float>(3),
                                   call.input<kernels::SoftmaxRow>(5), call.input<float>(4),
                                   {call.output<float>(0), call.output<float>(1),
                                    call.output<float>(2), call.output<float>(3)},
                                   call.workers);
              },
          .thread_scratch_bytes = attention.thread_scratch_bytes(true),
          .flops = attention.flops(true),
          .splits = true};
}

bool TakesLayout(int index, const Layout& /*layout*/, const Attrs& /*attrs*/) {
  return index != 5;  // The softmax rows.
}

constexpr Primitive kForward = {"attention", MakeForward, TakesLayout};
constexpr Primitive kBackward = {"attention_bp", MakeBackward, TakesLayout};

// A result that lies in memory as `like` does, so that the transpose which usually follows cancels.
struct ResultLike {
  ResultLike(Expr like, const Shape& shape) : order(Iota(std::ssize(shape))) {
    const std::optional<Ints> permutation = like.Transposed();
    if (permutation && permutation->size() == order.size() && permutation->back() == order.back()) {
      order = *permutation;
    }
    stored = {kFloat32, Permuted(shape, InversePermutation(order))};
  }

  Ints order;
  TensorType stored;
};

bool CanFuse(const Operands& x) {
  // Without a mask's gradient the scores take no memory, but they still need a shape.
  const double scores = static_cast<double>(ElementCount(x.ShapeOf(x.q.dim(-2), 1))) *
                        static_cast<double>(x.k.dim(-2));
  return x.q.dtype() == kFloat32 && x.q.size() > 0 && x.v.size() > 0 && scores > 0 &&
         scores <= kMaxElements;
}

Exprs KernelInputs(const Operands& x, ExprSpan more = {}) {
  Exprs inputs;
  for (const Expr operand : {x.q, x.k, x.v}) {
    inputs.push_back(BroadcastTo(operand, x.ShapeOf(operand.dim(-2), operand.dim(-1))));
  }
  inputs.insert(inputs.end(), more.begin(), more.end());
  if (x.mask) inputs.push_back(BroadcastTo(x.mask, x.ShapeOf(x.q.dim(-2), x.k.dim(-2))));
  return inputs;
}

// y, and the rows of the softmax.
Exprs RunForward(const Operands& x) {
  const ResultLike y(x.q, x.ShapeOf(x.q.dim(-2), x.v.dim(-1)));
  const Exprs outputs =
      Emit(kForward, KernelInputs(x), {y.stored, {kFloat32, x.ShapeOf(x.q.dim(-2), 2)}},
           {{"scale", x.scale}, {"causal", x.causal}, {"y_order", y.order}});
  return {Transpose(outputs[0], y.order), outputs[1]};
}

Exprs FusedAttention(const Call& call) {
  const Operands x = CheckOperands(call);
  return CanFuse(x) ? Exprs{RunForward(x)[0]} : Exprs();
}

Exprs FusedAttentionBp(const Backward& call) {
  const Operands x = CheckOperands(call);
  if (!CanFuse(x)) return {};
  const int64_t queries = x.q.dim(-2);
  const int64_t keys = x.k.dim(-2);
  const ResultLike dq(x.q, x.ShapeOf(queries, x.q.dim(-1)));
  const ResultLike dk(x.k, x.ShapeOf(keys, x.k.dim(-1)));
  const ResultLike dv(x.v, x.ShapeOf(keys, x.v.dim(-1)));
  const int64_t parts = kernels::Attention::KeyParts(ElementCount(x.heads), queries, keys);
  TensorType partials = dq.stored;
  if (parts > 1) partials.shape.insert(partials.shape.begin(), parts);
  const Exprs forward = RunForward(x);
  const Exprs outputs = Emit(kBackward, KernelInputs(x, {forward[0], call.upstream(), forward[1]}),
                             {partials, dk.stored, dv.stored, {kFloat32, x.ShapeOf(queries, keys)}},
                             {{"scale", x.scale},
                              {"causal", x.causal},
                              {"dq_order", dq.order},
                              {"dk_order", dk.order},
                              {"dv_order", dv.order}});
  return {Transpose(parts > 1 ? Sum(outputs[0], {0}) : outputs[0], dq.order),
          Transpose(outputs[1], dk.order), Transpose(outputs[2], dv.order),
          x.mask && x.mask.dtype() != kBool ? outputs[3] : Expr()};
}

}  // namespace

void AddAttentionOps(OpRegistry& registry) {
  registry.Add({
      .name = "attention",
      .doc = "Computes softmax(scale * q k' + mask) v for q [..., L, D], k [..., S, D] and v "
             "[..., S, Dv]. Leading axes broadcast, which gives grouped heads. scale defaults to "
             "1/sqrt(D). A bool mask hides a key where it is false, and a float one is added. With "
             "causal, "
             "query i sees keys 0 to i. A query whose mask hides every key gives zeros.",
      .inputs = {"q", "k", "v", Optional(Untyped("mask"))},
      .attrs = {OptionalAttr("scale", AttrType::kFloat), {"causal", false}},
      .expand = Attention,
      .fast = FusedAttention,
      .fast_bp = FusedAttentionBp,
      .samples = {"[1,4]{2,0,0,0} [2,4]{1,0,0,0,0,1,0,0} [2,1]{1,0} -> [1,1]{0.7310585786300049}",
                  "[2,1]{0,0} [3,1]{1,2,3} [3,1]{2,4,9} causal=true -> [2,1]{2,3}",
                  "[2,1]{0,0} [3,1]{1,2,3} [3,1]{2,4,9} bool[2,3]{0,1,1,0,0,0} -> [2,1]{6.5,0}",
                  ("[1,1]{0} [2,1]{1,nan} [2,1]{2,inf} bool[2]{1,0} kink -> [1,1]{2} "
                   "<- [1,1]{0} [2,1]{0,0} [2,1]{1,0} _"),
                  "[2,3] [0,3] [0,1] -> [2,1]{0,0}", "[2,3,4] [2,5,4] [2,5,3] [3,5] scale=0.7",
                  "[2,2,3,2] [2,1,4,2] [2,1,4,3] [4] causal=true", "[7,9] [18,9] [18,2] [2,1,18]"},
      .rejects = {{"[2,3] [2,4] [2,4]", "expected q"},
                  {"[2,3] [4,3] [4,3] [2,3]", "the mask must broadcast"},
                  {"[2,3] [4,3] [4,3] int64[4]~0..1", "Cast it to bool"},
                  {"[4,2,3] [2,2,3] [2,2,3]", "grouped heads"}},
  });
}

}  // namespace flatgrad::ops
