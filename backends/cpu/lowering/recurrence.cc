// Recurrences on float32. Each gate's weights are packed by a step of its own, which for constants
// runs once, and the input's product is done for all steps together unless doing it in each step
// pays.
#include "backends/cpu/kernels/recurrence.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/product.h"
#include "ops/primitives/recurrence.h"

namespace flatgrad::cpu {
namespace {

using primitives::Recurrence;
using primitives::RecurrenceBp;

constexpr Id kAbsent = -1;

// [gates, depth, hidden], in any layout.
struct PackGates {
  int64_t elements;  // Of each gate.

  const char* name() const { return "pack_gates"; }
  Attrs Parameters() const { return {{"elements", elements}}; }
  ops::Types Infer(ops::TypeSpan inputs) const {
    return {{kFloat32, {inputs[0].shape[0], elements}}};
  }
};

Kernel LowerPacking(const PackGates& /*packing*/, const KernelSpec& spec) {
  const auto run = [gates = spec.inputs[0]](const KernelCall& call) {
    kernels::PackGates({call.input<float>(0), {gates.strides[1], gates.strides[2]}},
                       gates.strides[0], gates.shape[0], gates.shape[1], gates.shape[2],
                       call.output<float>(0), call.workers);
  };
  return {run, {.splits = true}};
}

Id PackedGates(Id weights, int64_t hidden, bool transposed, ProgramBuilder& builder) {
  const Shape shape = builder.TypeOf(weights).shape;
  const Id gates = builder.Reshape(weights, {shape[0] / hidden, hidden, shape[1]});
  return builder.Add(PackGates{kernels::FindGemmBlocks<float>().PackedElements(shape[1], hidden)},
                     {transposed ? builder.Transpose(gates, {0, 2, 1}) : gates})[0];
}

// Its operands are the inputs of its struct in kernels/recurrence.h, in their order.
template <typename Plain>
struct Packed : Plain {
  void Reference(const ops::Arrays&) const = delete;

  static Packed Of(const Plain& plain) {
    Packed packed = {plain};
    if (!kernels::FeedingStepByStepPays(plain.shape, plain.shape.features))
      packed.shape.features = 0;
    return packed;
  }

  Ids Add(Ids operands, ProgramBuilder& builder) {
    this->places = primitives::DropAbsent(operands, [](Id id) { return id == kAbsent; });
    return builder.Add(*this, builder.Dense(operands));
  }
};

Ids WithGaps(const Ints& places, const Ids& inputs) {
  Ids operands;
  for (const int64_t place : places) operands.push_back(place < 0 ? kAbsent : inputs[place]);
  return operands;
}

Ids RewriteForward(const Recurrence& recurrence, Ids inputs, ProgramBuilder& builder) {
  using enum Recurrence::Operand;
  const Ids in = WithGaps(recurrence.places, inputs);
  auto packed = Packed<Recurrence>::Of(recurrence);
  const bool feeds = packed.shape.features > 0;
  Id fed = in[kInput];
  if (!feeds) {
    const Ids factors = {fed, builder.Transpose(in[kInputWeights], {1, 0})};
    fed = recurrence.shape.features > 0
              ? builder.Apply(ops::Primitive::Of(primitives::Product()), factors)[0]
              : builder.Constant(Tensor::Zeros(
                    primitives::Product().Infer(builder.program().TypesOf(factors))[0]));
    if (in[kBias] != kAbsent) fed = builder.Element(ops::ElementOp::kAdd, {fed, in[kBias]});
  }
  const auto pack = [&](Id weights) {
    return PackedGates(weights, packed.shape.hidden, true, builder);
  };
  return packed.Add({fed, pack(in[kWeights]), in[kExtra], in[kInitialH], in[kInitialC], in[kActive],
                     feeds ? pack(in[kInputWeights]) : kAbsent, feeds ? in[kBias] : kAbsent},
                    builder);
}

Ids RewriteBackward(const RecurrenceBp& recurrence, Ids inputs, ProgramBuilder& builder) {
  inputs[0] = PackedGates(inputs[0], recurrence.shape.hidden, false, builder);
  return Packed<RecurrenceBp>::Of(recurrence).Add(WithGaps(recurrence.places, inputs), builder);
}

template <typename Plain>
Kernel LowerPass(const Packed<Plain>& packed, const KernelSpec& spec) {
  const kernels::Recurrence recurrence(packed.shape);
  const auto run = [recurrence, places = packed.places](const KernelCall& call) {
    const auto in = [&](int operand) {
      return places[operand] < 0 ? nullptr : call.input<float>(places[operand]);
    };
    const auto out = [&](int index) { return call.output<float>(index); };
    const auto active = [&](int operand) { return reinterpret_cast<const bool*>(in(operand)); };
    if constexpr (std::is_same_v<Plain, Recurrence>) {
      recurrence.Forward(
          {in(0), in(1), in(2), in(3), in(4), active(5), out(0), out(1), out(2), in(6), in(7)},
          call.scratch, call.workers);
    } else {
      recurrence.Backward({in(0), in(1), in(2), in(3), active(4), in(5), in(6), in(7), out(0),
                           out(1), out(2), out(3), in(8)},
                          call.scratch, call.workers);
    }
  };
  kernels::Needs needs = recurrence.needs();
  needs.outputs = std::is_same_v<Plain, RecurrenceBp> && spec.outputs[1].size() > 0 ? 2 : 1;
  return {run, needs};
}

}  // namespace

void AddRecurrenceLowerings(Lowerings& lowerings) {
  lowerings.Add<Recurrence>({.takes = IsFloat32, .rewrite = RewriteForward});
  lowerings.Add<RecurrenceBp>({.takes = IsFloat32, .rewrite = RewriteBackward});
  lowerings.Add<PackGates>({.lower = LowerPacking});
  lowerings.Add<Packed<Recurrence>>({.lower = LowerPass});
  lowerings.Add<Packed<RecurrenceBp>>({.lower = LowerPass});
}

}  // namespace flatgrad::cpu
