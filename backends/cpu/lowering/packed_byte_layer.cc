// Runs a layer of bytes, and takes in the lines that alone read it.
#include "backends/cpu/lowering/packed_byte_layer.h"

#include "backends/cpu/lowering/lowerings.h"
#include "graph/trimming.h"

namespace flatgrad::cpu {
namespace {

using ops::ElementOp;

// The steps on bytes that a layer has taken in. They work in place on each block of its result, and
// then hand that to the step's own epilogue.
class MergedSteps final : public kernels::Epilogue {
 public:
  static constexpr size_t kFirstOperand = 6;

  MergedSteps(const PackedByteLayer& layer, const KernelSpec& spec, const KernelCall& call)
      : layer_(layer), spec_(spec), call_(call), filters_(layer.shape.filters()) {}

  void Run(int64_t part, const kernels::Block& block, std::byte* scratch) const override {
    const kernels::ByteElementLoops& loops = kernels::FindByteElementLoops();
    uint8_t* y = call_.output<uint8_t>(0) + block.row * filters_ + block.column;
    const kernels::ByteRows rows = {block.rows, block.columns, filters_};
    for (size_t index = 0; index < layer_.merged.size(); ++index) {
      if (const auto* combine = std::get_if<CombineBytes>(&layer_.merged[index])) {
        const kernels::Footprint b = OperandOf(index, block);
        loops.combine(combine->pair, y, reinterpret_cast<const uint8_t*>(b.data), b.row_bytes, y,
                      rows);
      } else {
        loops.look_up(y, call_.input<uint8_t>(kFirstOperand + index), y, rows);
      }
    }
    if (call_.epilogue != nullptr) call_.epilogue->Run(part, block, scratch);
  }

  bool HasSums() const override { return call_.epilogue != nullptr && call_.epilogue->HasSums(); }

  int Footprints(const kernels::Block& block, kernels::Footprint* footprints) const override {
    int count = call_.epilogue != nullptr ? call_.epilogue->Footprints(block, footprints) : 0;
    for (size_t index = 0; index < layer_.merged.size() && count < kMaxFootprints; ++index) {
      if (!std::holds_alternative<CombineBytes>(layer_.merged[index])) continue;
      footprints[count] = OperandOf(index, block);
      count += footprints[count].row_bytes > 0;
    }
    return count;
  }

 private:
  // A pair's second operand is one row, or as large as the result.
  kernels::Footprint OperandOf(size_t index, const kernels::Block& block) const {
    const int64_t step = spec_.inputs[kFirstOperand + index].shape.back() > filters_ ? filters_ : 0;
    return {call_.inputs[kFirstOperand + index] + block.row * step + block.column, block.columns,
            step};
  }

  const PackedByteLayer& layer_;
  const KernelSpec& spec_;
  const KernelCall& call_;
  int64_t filters_;
};

Kernel LowerLayer(const PackedByteLayer& packed, const KernelSpec& spec) {
  const kernels::ByteLayer layer(packed.shape, kernels::FindByteLoops());
  const auto run = [layer, packed, spec](const KernelCall& call) {
    kernels::ByteOperands operands = {call.input<uint8_t>(0), *call.input<uint8_t>(2),
                                      call.inputs[1], call.outputs[0]};
    if (!layer.shape.levels) {
      for (size_t index = 0; index < packed.merged.size(); ++index) {
        const bool adds = std::get<ElementOp>(packed.merged[index]) == ElementOp::kAdd;
        (adds ? operands.shifts : operands.factors) = {call.input<float>(3 + index),
                                                       spec.inputs[3 + index].strides.back() == 0};
      }
      return layer.Run(operands, call.workers, call.epilogue);
    }
    operands.bias = call.input<int32_t>(3);
    operands.factors = {call.input<float>(4)};
    operands.shifts = {call.input<float>(5)};
    const MergedSteps steps(packed, spec, call);
    layer.Run(operands, call.workers, packed.merged.empty() ? call.epilogue : &steps);
  };
  return {run, layer.needs()};
}

// What the layer must do to stand for the reader too, given the reader's other operand.
std::optional<PackedByteLayer::Merged> MergedWork(const PackedByteLayer& layer,
                                                  const SoleReader& use, const Layout& other) {
  const ops::Instruction& reader = use.reader.instruction;
  if (layer.shape.levels) {
    if (use.operand != 0) return std::nullopt;
    if (PrimitiveOf<LookUpBytes>(reader) != nullptr) return LookUpBytes();
    const auto* combine = PrimitiveOf<CombineBytes>(reader);
    const bool fits =
        combine != nullptr && other.shape.front() == 1 &&
        (other.size() == layer.shape.filters() || other.size() == layer.result.size());
    return fits ? std::optional(*combine) : std::nullopt;
  }
  const auto across = static_cast<ptrdiff_t>(other.strides.size()) - 1;
  if (!layer.shape.scales || reader.form != Form::kElement ||
      (other.strides.back() != 0 && other.strides.back() != 1) ||
      std::count(other.strides.begin(), other.strides.begin() + across, 0) < across) {
    return std::nullopt;
  }
  // A product, and then a sum.
  const ElementOp op = reader.element_op();
  const bool has_sum =
      !layer.merged.empty() && std::get<ElementOp>(layer.merged.back()) == ElementOp::kAdd;
  const bool fits =
      op == ElementOp::kMultiply ? layer.merged.empty() : op == ElementOp::kAdd && !has_sum;
  return fits ? std::optional(op) : std::nullopt;
}

std::optional<ops::Instruction> MergeReader(const PackedByteLayer& layer, const SoleReader& use) {
  PackedByteLayer both = layer;
  both.result = use.program.values[use.reader.first_result].type;
  if (both.result.shape.empty() || both.result.shape.back() != layer.shape.filters())
    return std::nullopt;
  ops::Instruction instruction = use.source.instruction;
  const ops::Instruction& reader = use.reader.instruction;
  if (reader.form == Form::kCast && !layer.shape.scales && both.result.dtype == kFloat32) {
    both.shape.scales = true;
  } else {
    if (reader.inputs.size() != 2) return std::nullopt;
    const Id other = reader.inputs[1 - use.operand];
    const auto work = MergedWork(layer, use, use.program.values[other].layout());
    if (!work) return std::nullopt;
    both.merged.push_back(*work);
    instruction.inputs.push_back(other);
  }
  instruction.primitive = ops::Primitive::Of(std::move(both));
  return instruction;
}

}  // namespace

void AddPackedByteLayerLowerings(Lowerings& lowerings) {
  if constexpr (!Keeps("ops/primitives/byte_layers.h")) return;
  lowerings.Add<PackedByteLayer>({.lower = LowerLayer, .merge = MergeReader});
}

}  // namespace flatgrad::cpu
