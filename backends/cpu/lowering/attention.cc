// Attention on float32, tile by tile. Operands are read in any layout, and each result lies in
// memory as its operand does, so that the transpose which usually follows cancels.
//
// In the CPU's own primitives, k and v have one matrix for each group of heads.
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/lowering/attention_operands.h"
#include "backends/cpu/lowering/lowerings.h"
#include "base/joined.h"
#include "ops/primitives/attention.h"

namespace flatgrad::cpu {
namespace {

using primitives::Attention;
using primitives::AttentionBp;

constexpr int64_t kMinRoundedDepth = 16;  // Below that, rounding costs what it saves.

// Queries are few up to the first, and beyond that if each has so many keys.
constexpr int64_t kAlwaysFew = 4;
constexpr int64_t kKeysPerRow = 8;

// `like`, with the heads of q.
TensorType ForEachHead(const TensorType& q, TensorType like) {
  std::copy(q.shape.begin(), q.shape.end() - 2, like.shape.begin());
  return like;
}

// The first results are stored with their axes in another order, and read through these transposes.
template <typename Plain>
struct Tiled : Plain {
  std::vector<Ints> orders;
  bool few = false;     // The queries are the rows of the kernel's tiles.
  bool rounds = false;  // To bfloat16.

  Attrs Parameters() const {
    Attrs parameters = Plain::Parameters();
    for (size_t i = 0; i < orders.size(); ++i) parameters.Set(absl::StrCat("order", i), orders[i]);
    if (few) parameters.Set("few", true);
    if (rounds) parameters.Set("rounds", true);
    return parameters;
  }
  ops::Types Infer(ops::TypeSpan inputs) const {
    const ops::Types all_heads = {inputs[0], ForEachHead(inputs[0], inputs[1]),
                                  ForEachHead(inputs[0], inputs[2])};
    ops::Types types = Plain::Infer(all_heads);
    for (size_t i = 0; i < orders.size(); ++i)
      types[i].shape = Permuted(types[i].shape, InversePermutation(orders[i]));
    return types;
  }
  void Reference(const ops::Arrays&) const = delete;
};

// For few queries: q, k, v, past k, past v, [bias], [seen] -> Attention's results, the past and k,
// the past and v
struct Appending {
  Tiled<Attention> tiled;
  int64_t past = 0;  // Keys.

  const char* name() const { return tiled.name(); }
  Attrs Parameters() const {
    Attrs parameters = tiled.Parameters();
    parameters.Set("past", past);
    return parameters;
  }
  TensorType Whole(TensorType fresh) const {
    fresh.shape.end()[-2] += past;
    return fresh;
  }
  double Flops(ops::TypeSpan inputs) const {
    return tiled.Flops({inputs[0], Whole(inputs[1]), inputs[2]});
  }
  ops::Types Infer(ops::TypeSpan inputs) const {
    return Joined(tiled.Infer(inputs), {Whole(inputs[1]), Whole(inputs[2])});
  }
};

bool HaveAdjacentColumns(std::initializer_list<Id> operands, const ProgramBuilder& builder) {
  return std::ranges::all_of(operands,
                             [&](Id x) { return builder.LayoutOf(x).strides.back() == 1; });
}

// Also puts in `inputs` the keys and values that the kernel is to read.
template <typename Plain>
Tiled<Plain> Tile(const Plain& attention, Ids& inputs, ProgramBuilder& builder) {
  const Shape& q = builder.TypeOf(inputs[0]).shape;
  Tiled<Plain> tiled = {attention};
  for (const Id like : absl::MakeSpan(inputs).first(std::is_same_v<Plain, AttentionBp> ? 3 : 1)) {
    const Ints order = builder.Transposed(like).value_or(Iota(std::ssize(q)));
    tiled.orders.push_back(order.back() == std::ssize(q) - 1 ? order : Iota(std::ssize(q)));
  }
  const Id k = WithoutRepeats(inputs[1], builder);
  const Id v = WithoutRepeats(inputs[2], builder);
  const auto heads = [&](Id x) { return IntSpan(builder.TypeOf(x).shape).first(q.size() - 2); };
  if (heads(k) == heads(v)) {
    inputs[1] = k;
    inputs[2] = v;
  }
  const int64_t queries = q.end()[-2];
  const int64_t keys = builder.TypeOf(inputs[1]).shape.end()[-2];
  tiled.few =
      queries <= std::clamp(keys / kKeysPerRow, kAlwaysFew, kernels::Attention::kFewQueries) &&
      HaveAdjacentColumns({inputs[1], inputs[2]}, builder);
  tiled.rounds = !tiled.few && builder.precision() == kBFloat16 &&
                 std::min(q.back(), builder.TypeOf(inputs[2]).shape.back()) >= kMinRoundedDepth;
  return tiled;
}

template <typename P>
Ids AddInOrder(const P& primitive, const std::vector<Ints>& orders, const Ids& inputs,
               ProgramBuilder& builder) {
  Ids results = builder.Add(primitive, inputs);
  for (size_t i = 0; i < orders.size(); ++i) results[i] = builder.Transpose(results[i], orders[i]);
  return results;
}

// Few queries read a cache that has just grown in its two pieces, and write it in passing.
Ids RewriteForward(const Attention& attention, Ids inputs, ProgramBuilder& builder) {
  const Tiled<Attention> tiled = Tile(attention, inputs, builder);
  const Ids whole = {inputs[1], inputs[2]};
  const auto k = tiled.few ? FindAppended(whole[0], builder) : std::nullopt;
  const auto v = k ? FindAppended(whole[1], builder) : std::nullopt;
  const auto keys = [&](Id x) { return builder.TypeOf(x).shape.end()[-2]; };
  if (!v || keys(k->past) != keys(v->past) ||
      !HaveAdjacentColumns({k->past, k->fresh, v->past, v->fresh}, builder)) {
    return AddInOrder(tiled, tiled.orders, inputs, builder);
  }
  inputs[1] = k->fresh;
  inputs[2] = v->fresh;
  inputs.insert(inputs.begin() + 3, {k->past, v->past});
  const Ids results = AddInOrder(Appending{tiled, keys(k->past)}, tiled.orders, inputs, builder);
  for (const int i : {0, 1})
    builder.AddTwin(builder.program().values[whole[i]].root, results[2 + i]);
  return {results[0], results[1]};
}

Ids RewriteBackward(const AttentionBp& attention, Ids inputs, ProgramBuilder& builder) {
  inputs[5] = builder.Dense(inputs[5]);  // The rows of a Jacobian share what was kept.
  const Tiled<AttentionBp> tiled = Tile(attention, inputs, builder);
  return AddInOrder(tiled, tiled.orders, inputs, builder);
}

// Describes a use to the kernel, which has a further axis for the heads of a group.
class Use {
 public:
  // The masks, if any, start at input `masks`.
  Use(const Attention& attention, bool rounds, const KernelSpec& spec, int64_t masks) {
    const Shape& q = spec.inputs[0].shape;
    const Shape& k = spec.inputs[1].shape;
    const int64_t group = q.size() > 2 ? q.end()[-3] / k.end()[-3] : 1;
    shape = {.heads = Joined(Shape(k.begin(), k.end() - 2), {group}),
             .queries = q.end()[-2],
             .keys = k.end()[-2],
             .depth = q.back(),
             .value_depth = spec.inputs[2].shape.back(),
             .scale = static_cast<float>(attention.scale),
             .causal = attention.causal,
             .fill = attention.fill,
             .zero_if_blind = attention.zero_if_blind,
             .rounds = rounds};
    shape.q = Own(spec.inputs[0].strides);
    shape.k = Shared(spec.inputs[1].strides);
    shape.v = Shared(spec.inputs[2].strides);
    for (int64_t index = masks; index < std::ssize(spec.inputs); ++index) {
      const bool is_bool = spec.inputs[index].dtype == kBool;
      (is_bool ? shape.seen : shape.bias) = Own(spec.inputs[index].strides);
      (is_bool ? masks_.seen : masks_.bias) = index;
    }
  }

  static kernels::HeadSteps Shared(IntSpan strides) {
    return {Joined(Ints(strides.begin(), strides.end() - 2), {0}),
            {strides.end()[-2], strides.back()}};
  }
  // Of an array that has a matrix for every head.
  kernels::HeadSteps Own(IntSpan strides) const {
    kernels::HeadSteps steps = Shared(strides);
    if (strides.size() == 2) return steps;
    steps.heads.back() = strides.end()[-3];
    steps.heads.end()[-2] *= shape.heads.back();
    return steps;
  }
  kernels::HeadSteps Own(const TensorType& result, const Ints& order) const {
    return Own(Permuted(DenseStrides(result.shape), order));
  }

  // A function from a call to its operands.
  auto Operands() const {
    return [masks = masks_, past = shape.past > 0](const KernelCall& call) {
      return kernels::AttentionOperands{call.input<float>(0),
                                        call.input<float>(1),
                                        call.input<float>(2),
                                        masks.bias > 0 ? call.input<float>(masks.bias) : nullptr,
                                        masks.seen > 0 ? call.input<uint8_t>(masks.seen) : nullptr,
                                        past ? call.input<float>(3) : nullptr,
                                        past ? call.input<float>(4) : nullptr};
    };
  }

  kernels::AttentionShape shape;

 private:
  struct {
    int64_t bias = 0;  // Which input, or 0 for none.
    int64_t seen = 0;
  } masks_;
};

Kernel LowerForward(const Tiled<Attention>& tiled, int64_t past, const KernelSpec& spec) {
  Use use(tiled, tiled.rounds, spec, past > 0 ? 5 : 3);
  use.shape.y = use.Own(spec.outputs[0], tiled.orders[0]);
  if (past > 0) {
    use.shape.keys += use.shape.past = past;
    use.shape.past_k = Use::Shared(spec.inputs[3].strides);
    use.shape.past_v = Use::Shared(spec.inputs[4].strides);
  }
  const kernels::Attention attention(use.shape);
  const auto run = [=, few = tiled.few, operands = use.Operands()](const KernelCall& call) {
    auto* y = call.output<float>(0);
    auto* softmax = call.output<kernels::SoftmaxRow>(1);
    if (!few) return attention.Forward(operands(call), y, softmax, call.scratch, call.workers);
    kernels::AttentionCache cache = {};
    if (past > 0) cache = {call.output<float>(2), call.output<float>(3)};
    attention.ForwardFew(operands(call), y, softmax, cache, call.scratch, call.workers);
  };
  return {run, tiled.few ? attention.ForwardFewNeeds() : attention.ForwardNeeds()};
}

Kernel LowerBackward(const Tiled<AttentionBp>& tiled, const KernelSpec& spec) {
  Use use(tiled.forward, tiled.rounds, spec, 6);
  use.shape.y = use.Own(spec.inputs[3].strides);
  use.shape.upstream = use.Own(spec.inputs[4].strides);
  use.shape.dq = use.Own(spec.outputs[0], tiled.orders[0]);
  use.shape.dk = use.Own(spec.outputs[1], tiled.orders[1]);
  use.shape.dv = use.Own(spec.outputs[2], tiled.orders[2]);
  const kernels::Attention attention(use.shape);
  const auto run = [=, few = tiled.few, operands = use.Operands()](const KernelCall& call) {
    const auto* y = call.input<float>(3);
    const auto* upstream = call.input<float>(4);
    const auto* softmax = call.input<kernels::SoftmaxRow>(5);
    const kernels::AttentionGradients to = {call.output<float>(0), call.output<float>(1),
                                            call.output<float>(2), call.output<float>(3)};
    if (few) return attention.BackwardFew(operands(call), y, softmax, upstream, to, call.workers);
    attention.Backward(operands(call), y, softmax, upstream, to, call.scratch, call.workers);
  };
  return {run, tiled.few ? attention.BackwardFewNeeds() : attention.BackwardNeeds()};
}

}  // namespace

void AddAttentionLowerings(Lowerings& lowerings) {
  lowerings.Add<Attention>({.takes = IsFloat32, .rewrite = RewriteForward});
  lowerings.Add<AttentionBp>({.takes = IsFloat32, .rewrite = RewriteBackward});
  lowerings.Add<Tiled<Attention>>(
      {.lower = [](const Tiled<Attention>& tiled, const KernelSpec& spec) {
        return LowerForward(tiled, 0, spec);
      }});
  lowerings.Add<Appending>({.lower = [](const Appending& appending, const KernelSpec& spec) {
    return LowerForward(appending.tiled, appending.past, spec);
  }});
  lowerings.Add<Tiled<AttentionBp>>({.lower = LowerBackward});
}

}  // namespace flatgrad::cpu
