// Attention on float32, tile by tile. Operands are read in any layout, and each result lies in
// memory as its operand does, so that the transpose which usually follows cancels.
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/attention.h"

namespace flatgrad::cpu {
namespace {

using primitives::Attention;
using primitives::AttentionBp;

// The first results are stored with their axes in another order, and read through these transposes.
template <typename Plain>
struct Tiled : Plain {
  std::vector<Ints> orders;
  int64_t parts = 1;  // The first result is this many partial sums, along a further axis.

  Attrs Parameters() const {
    Attrs parameters = Plain::Parameters();
    for (size_t i = 0; i < orders.size(); ++i) parameters.Set(absl::StrCat("order", i), orders[i]);
    return parameters;
  }
  ops::Types Infer(ops::TypeSpan inputs) const {
    ops::Types types = Plain::Infer(inputs);
    for (size_t i = 0; i < orders.size(); ++i)
      types[i].shape = Permuted(types[i].shape, InversePermutation(orders[i]));
    if (parts > 1) types[0].shape.insert(types[0].shape.begin(), parts);
    return types;
  }
  void Reference(const ops::Arrays&) const = delete;
};

template <typename Plain>
Ids Rewrite(const Plain& attention, Ids inputs, ProgramBuilder& builder) {
  constexpr bool kBackward = std::is_same_v<Plain, AttentionBp>;
  const Shape q = builder.TypeOf(inputs[0]).shape;
  Tiled<Plain> tiled = {attention};
  for (const Id like : absl::MakeConstSpan(inputs).first(kBackward ? 3 : 1)) {
    const Ints order = builder.Transposed(like).value_or(Iota(std::ssize(q)));
    tiled.orders.push_back(order.back() == std::ssize(q) - 1 ? order : Iota(std::ssize(q)));
  }
  if (kBackward) {
    tiled.parts =
        kernels::Attention::KeyParts(ElementCount(IntSpan(q).first(q.size() - 2)), q.end()[-2],
                                     builder.TypeOf(inputs[1]).shape.end()[-2]);
  }
  Ids results = builder.Add(tiled, inputs);
  if (tiled.parts > 1) {
    results[0] = builder.Reshape(builder.Reduce(ops::ReduceOp::kSum, results[0], {0}),
                                 Permuted(q, InversePermutation(tiled.orders[0])));
  }
  for (size_t i = 0; i < tiled.orders.size(); ++i)
    results[i] = builder.Transpose(results[i], tiled.orders[i]);
  return results;
}

kernels::HeadSteps StepsOf(IntSpan strides) {
  return {{strides.begin(), strides.end() - 2}, {strides.end()[-2], strides.back()}};
}

kernels::HeadSteps StepsOf(const TensorType& result, const Ints& order) {
  return StepsOf(Permuted(DenseStrides(IntSpan(result.shape).last(order.size())), order));
}

kernels::AttentionShape ShapeOf(const Attention& attention, const KernelSpec& spec,
                                size_t mask_index) {
  const Shape& q = spec.inputs[0].shape;
  kernels::AttentionShape shape = {.heads = {q.begin(), q.end() - 2},
                                   .queries = q.end()[-2],
                                   .keys = spec.inputs[1].shape.end()[-2],
                                   .depth = q.back(),
                                   .value_depth = spec.inputs[2].shape.back(),
                                   .scale = static_cast<float>(attention.scale),
                                   .causal = attention.causal,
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

Kernel LowerForward(const Tiled<Attention>& tiled, const KernelSpec& spec) {
  kernels::AttentionShape shape = ShapeOf(tiled, spec, 3);
  shape.y = StepsOf(spec.outputs[0], tiled.orders[0]);
  const kernels::Attention attention(std::move(shape));
  const auto run = [attention, has_mask = spec.inputs.size() > 3](const KernelCall& call) {
    attention.Forward(OperandsOf(call, has_mask, 3), call.output<float>(0),
                      call.output<kernels::SoftmaxRow>(1), call.workers);
  };
  return {run,
          {.thread_scratch_bytes = attention.thread_scratch_bytes(false),
           .splits = true,
           .outputs = 1}};
}

Kernel LowerBackward(const Tiled<AttentionBp>& tiled, const KernelSpec& spec) {
  kernels::AttentionShape shape = ShapeOf(tiled.forward, spec, 6);
  shape.y = StepsOf(spec.inputs[3].strides);
  shape.upstream = StepsOf(spec.inputs[4].strides);
  shape.dq = StepsOf(spec.outputs[0], tiled.orders[0]);
  shape.dk = StepsOf(spec.outputs[1], tiled.orders[1]);
  shape.dv = StepsOf(spec.outputs[2], tiled.orders[2]);
  const kernels::Attention attention(std::move(shape));
  const auto run = [attention, has_mask = spec.inputs.size() > 6](const KernelCall& call) {
    attention.Backward(OperandsOf(call, has_mask, 6), call.input<float>(3),
                       call.input<kernels::SoftmaxRow>(5), call.input<float>(4),
                       {call.output<float>(0), call.output<float>(1), call.output<float>(2),
                        call.output<float>(3)},
                       call.workers);
  };
  return {run, {.thread_scratch_bytes = attention.thread_scratch_bytes(true), .splits = true}};
}

}  // namespace

void AddAttentionLowerings(Lowerings& lowerings) {
  lowerings.Add<Attention>({.takes = IsFloat32, .rewrite = Rewrite});
  lowerings.Add<AttentionBp>({.takes = IsFloat32, .rewrite = Rewrite});
  lowerings.Add<Tiled<Attention>>({.lower = LowerForward});
  lowerings.Add<Tiled<AttentionBp>>({.lower = LowerBackward});
}

}  // namespace flatgrad::cpu
