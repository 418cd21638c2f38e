// Rounding to bytes. Where the floats were themselves computed from bytes, one step goes from those
// to the result, and the floats are never made unless something else reads them.
#include "ops/primitives/quantize.h"

#include <cmath>
#include <numeric>

#include "backends/cpu/lowering/byte_elements.h"
#include "backends/cpu/lowering/lowerings.h"
#include "backends/cpu/lowering/packed_byte_layer.h"
#include "ops/primitives/byte_layers.h"
#include "runtime/compile/dequantized.h"

namespace flatgrad::cpu {
namespace {

using kernels::Levels;
using ops::ElementOp;
using primitives::Quantize;
using runtime::Dequantized;

constexpr int64_t kPartFloats = 8 << 10;     // About a microsecond.
constexpr int64_t kMinPieceElements = 2048;  // Of a concatenation: worth a step of its own.
// These bound the search, which is made for each rounding.
constexpr int kMaxDepth = 8;
constexpr size_t kMaxTableValues = 64;

Levels LevelsOf(DType dtype, int zero) {
  return dtype == kInt8 ? Levels{zero, INT8_MIN, INT8_MAX} : Levels{zero, 0, UINT8_MAX};
}

Kernel LowerQuantize(const Quantize& /*quantize*/, const KernelSpec& spec) {
  const int64_t count = spec.outputs[0].size();
  const auto run = [count, dtype = spec.outputs[0].dtype,
                    loop = kernels::FindByteElementLoops().quantize](const KernelCall& call) {
    const Levels levels =
        LevelsOf(dtype, dtype == kInt8 ? int{*call.input<int8_t>(2)} : *call.input<uint8_t>(2));
    call.workers.ForRanges(count, kPartFloats, [&](int64_t begin, int64_t end, std::byte*) {
      loop(call.input<float>(0) + begin, *call.input<float>(1), levels,
           call.output<uint8_t>(0) + begin, end - begin);
    });
  };
  return {run, {.splits = count > kPartFloats}};
}

// An element-wise primitive, whose result keeps the memory order of its first operand.
Id AddInOrder(auto primitive, Ids inputs, ProgramBuilder& builder) {
  const Ints order = ops::MemoryOrder(builder.LayoutOf(inputs[0]).strides);
  inputs[0] = builder.Transpose(inputs[0], order);
  return builder.Transpose(builder.Add(primitive, builder.Dense(inputs))[0],
                           InversePermutation(order));
}

// If a value is element-wise work on one tensor of bytes, does the same work on all 256 of them.
class Tabulation {
 public:
  static constexpr int64_t kEntries = 256;

  explicit Tabulation(ProgramBuilder& builder) : builder_(builder) {}

  std::optional<Id> TableOf(Id value) {
    const auto [entry, added] = tables_.try_emplace(value);
    if (!added || tables_.size() > kMaxTableValues) return entry->second;
    const std::optional<Id> table = Compute(value);
    return tables_[value] = table;
  }

  std::optional<Id> bytes() const { return bytes_; }

 private:
  std::optional<Id> Compute(Id value) {
    const DType dtype = builder_.TypeOf(value).dtype;
    if (builder_.IsConstant(value)) {
      const std::optional<Id> number = Repeated(builder_, value);
      return number ? std::optional(builder_.Broadcast(*number, {kEntries})) : std::nullopt;
    }
    ops::Instruction source = builder_.program().LineOf(value).instruction;
    if (primitives::IsByte(dtype)) {
      if (PrimitiveOf<LookUpBytes>(source) == nullptr) return AllBytes(value);
      const std::optional<Id> indices = TableOfOperand(value, source.inputs[0]);
      if (!indices) return std::nullopt;
      return builder_.Add(LookUpBytes(), {*indices, source.inputs[1]})[0];
    }
    // Work on integers might refuse a byte that never occurs.
    if ((dtype != kFloat32 && dtype != kBool) ||
        (source.form != Form::kElement && source.form != Form::kCast)) {
      return std::nullopt;
    }
    for (Id& operand : source.inputs) {
      const std::optional<Id> table = TableOfOperand(value, operand);
      if (!table) return std::nullopt;
      operand = *table;
    }
    return builder_.Emit(std::move(source), {TensorType{dtype, {kEntries}}})[0];
  }

  std::optional<Id> TableOfOperand(Id value, Id operand) {
    const std::optional<Id> alike = ViewAlike(builder_, value, operand);
    return alike ? TableOf(*alike) : std::nullopt;
  }

  std::optional<Id> AllBytes(Id value) {
    if (std::exchange(bytes_, value)) return std::nullopt;
    Tensor all = Tensor::Uninitialized({builder_.TypeOf(value).dtype, {kEntries}});
    std::iota(all.mutable_data<uint8_t>(), all.mutable_data<uint8_t>() + kEntries, uint8_t{0});
    return builder_.Constant(std::move(all));
  }

  ProgramBuilder& builder_;
  std::optional<Id> bytes_;
  absl::flat_hash_map<Id, std::optional<Id>> tables_;
};

// (the sums of a layer of bytes + bias) * factors + shifts. Each is a vector along the last axis.
struct ScaledSums {
  const ops::Instruction* layer;
  Id bias;
  Id factors;
  Id shifts;
};

// For a scale and a zero point that are known, and a scale that is positive.
class Rounding {
 public:
  Rounding(ProgramBuilder& builder, Id scale, Id zero)
      : builder_(builder),
        program_(builder.program()),
        scale_id_(scale),
        zero_id_(zero),
        dtype_(builder.TypeOf(zero).dtype),
        scale_(static_cast<float>(*builder.Uniform(scale))),
        zero_(static_cast<int>(*builder.Uniform(zero))) {}

  Id Round(Id x, int depth) {
    if (builder_.Uniform(x) == 0.0) return builder_.Broadcast(zero_id_, builder_.TypeOf(x).shape);
    const std::optional<Id> bytes =
        depth > 0 && !builder_.IsConstant(x) ? FromBytes(x, depth - 1) : std::nullopt;
    return bytes ? *bytes : AddInOrder(Quantize(), {x, scale_id_, zero_id_}, builder_);
  }

 private:
  std::optional<Id> FromBytes(Id x, int depth) {
    if (const std::optional<Dequantized> same = FindDequantized(builder_, x);
        same && builder_.TypeOf(same->bytes).dtype == dtype_ &&
        builder_.Uniform(same->scale) == scale_ && builder_.Uniform(same->zero) == zero_) {
      return same->bytes;
    }
    const Id root = program_.values[x].root;
    if (root != x) {
      if (builder_.TypeOf(x).size() < builder_.TypeOf(root).size()) return ByTable(x);
      return ViewOrCopyAlike(builder_, x, Round(root, depth));
    }
    ops::Instruction source = program_.LineOf(x).instruction;
    const TensorType type = {dtype_, builder_.TypeOf(x).shape};
    if (source.form == Form::kCast && builder_.TypeOf(source.inputs[0]).dtype == kFloat32) {
      return Round(source.inputs[0], depth);
    }
    if (source.form == Form::kConcat &&
        type.size() >= kMinPieceElements * std::ssize(source.inputs)) {
      for (Id& piece : source.inputs) piece = Round(piece, depth / 2);
      return builder_.Emit(std::move(source), {type})[0];
    }
    std::optional<Id> bytes = ByTable(x);
    Levels levels = LevelsOf(dtype_, zero_);
    for (int count = 0; count < kMaxDepth && TakeClip(x, levels); ++count) continue;
    if (!bytes) bytes = ByLayer(x, levels);
    if (!bytes) bytes = ByPair(x, levels);
    return bytes ? std::optional(builder_.Reshape(*bytes, type.shape)) : std::nullopt;
  }

  std::optional<Id> ByTable(Id x) {
    Tabulation tabulation(builder_);
    const std::optional<Id> floats = tabulation.TableOf(x);
    if (!floats) return std::nullopt;
    return AddInOrder(LookUpBytes(), {*tabulation.bytes(), Round(*floats, 0)}, builder_);
  }

  // Rounding keeps order, so a maximum or a minimum with a number only narrows the levels.
  bool TakeClip(Id& x, Levels& levels) const {
    const ops::Instruction& source = program_.LineOf(x).instruction;
    const bool is_floor = Is(source, ElementOp::kMaximum);
    if (!is_floor && !Is(source, ElementOp::kMinimum)) return false;
    const std::optional<double> bound = builder_.Uniform(source.inputs[1]);
    if (!bound || std::isnan(*bound) || !program_.ShowsWholeRoot(source.inputs[0])) return false;
    const double level = double{std::nearbyint(static_cast<float>(*bound) / scale_)} + zero_;
    (is_floor ? levels.low : levels.high) =
        static_cast<int>(std::clamp<double>(level, levels.low, levels.high));
    x = program_.values[source.inputs[0]].root;
    return true;
  }

  std::optional<Id> ByLayer(Id x, const Levels& levels) {
    const std::optional<ScaledSums> sums = FindSums(x, kMaxDepth);
    if (!sums) return std::nullopt;
    PackedByteLayer layer = *PrimitiveOf<PackedByteLayer>(*sums->layer);
    layer.shape.scales = true;
    layer.shape.levels = levels;
    layer.result.dtype = dtype_;
    Ids inputs = sums->layer->inputs;
    inputs.push_back(builder_.Dense(sums->bias));
    for (const Id floats : {sums->factors, sums->shifts})
      inputs.push_back(builder_.Dense(builder_.Element(ElementOp::kDivide, {floats, scale_id_})));
    return builder_.Add(layer, inputs)[0];
  }

  std::optional<ScaledSums> FindSums(Id x, int depth) {
    if (depth == 0 || !program_.ShowsWholeRoot(x)) return std::nullopt;
    const ops::Instruction& source = program_.LineOf(x).instruction;
    const DType dtype = builder_.TypeOf(x).dtype;
    if (dtype != kFloat32 && dtype != kInt32) return std::nullopt;
    if (const auto* layer = PrimitiveOf<PackedByteLayer>(source)) {
      const Shape shape = {layer->shape.filters()};
      return ScaledSums{&source, Full(builder_, {kInt32, shape}, 0),
                        Full(builder_, {kFloat32, shape}, 1), Full(builder_, {kFloat32, shape}, 0)};
    }
    if (source.form == Form::kCast && dtype == kFloat32)
      return FindSums(source.inputs[0], depth - 1);
    const bool adds = Is(source, ElementOp::kAdd);
    const bool scales = Is(source, ElementOp::kMultiply) || Is(source, ElementOp::kMulAdd);
    if (!adds && !(scales && dtype == kFloat32)) return std::nullopt;
    const auto rank = [&](Id operand) {
      return std::pair(!builder_.IsConstant(operand), builder_.LayoutOf(operand).IsDense());
    };
    Ids operands = source.inputs;
    if (rank(operands[1]) > rank(operands[0])) std::swap(operands[0], operands[1]);
    std::optional<ScaledSums> sums = FindSums(operands[0], depth - 1);
    if (!sums) return std::nullopt;
    for (Id& operand : absl::MakeSpan(operands).subspan(1)) {
      const std::optional<Id> row = RepeatedRow(operand, builder_.TypeOf(sums->bias).size());
      if (!row) return std::nullopt;
      operand = *row;
    }
    Id& changed = dtype == kInt32 ? sums->bias : sums->shifts;
    operands[0] = changed;
    changed = builder_.Element(source.element_op(), operands);
    if (scales)
      sums->factors = builder_.Element(ElementOp::kMultiply, {sums->factors, operands[1]});
    return sums;
  }

  // The first row, if as a matrix of that width the value has no other.
  std::optional<Id> RepeatedRow(Id value, int64_t columns) {
    const Id matrix = builder_.Reshape(value, {builder_.TypeOf(value).size() / columns, columns});
    return Repeated(builder_, matrix, 1);
  }

  std::optional<Id> ByPair(Id x, const Levels& levels) {
    const ops::Instruction& source = program_.LineOf(x).instruction;
    const bool multiplies = Is(source, ElementOp::kMultiply);
    const bool subtracts = Is(source, ElementOp::kSubtract);
    if (!multiplies && !subtracts && !Is(source, ElementOp::kAdd)) return std::nullopt;
    kernels::BytePair::Side sides[2];
    Id bytes[2];
    for (const int i : {0, 1}) {
      const std::optional<Dequantized> found = FindDequantized(builder_, source.inputs[i]);
      const std::optional<double> scale = found ? builder_.Uniform(found->scale) : std::nullopt;
      const std::optional<double> zero = found ? builder_.Uniform(found->zero) : std::nullopt;
      if (!scale || !zero) return std::nullopt;
      const double divisor = i == 0 ? scale_ : multiplies ? 1 : subtracts ? -scale_ : scale_;
      bytes[i] = found->bytes;
      sides[i] = {builder_.TypeOf(bytes[i]).dtype == kInt8, static_cast<int>(*zero),
                  static_cast<float>(*scale / divisor)};
      if (!std::isfinite(sides[i].factor)) return std::nullopt;
    }
    // The operand that is made last goes first, where the step that makes it may take this one in.
    const auto rank = [&](Id operand) {
      return std::pair(builder_.LayoutOf(operand).IsDense(), program_.values[operand].line);
    };
    const int whole = rank(bytes[1]) > rank(bytes[0]) ? 1 : 0;
    const Shape shape = AsRepeatedRows(builder_.LayoutOf(bytes[1 - whole]));
    const Id rows = builder_.Slice(builder_.Reshape(bytes[1 - whole], shape), 1, 0, 1);
    return builder_.Add(CombineBytes{{multiplies, sides[whole], sides[1 - whole], levels}, dtype_},
                        builder_.Dense({bytes[whole], rows}))[0];
  }

  // [count, rows, columns], in which each matrix repeats its first row.
  static Shape AsRepeatedRows(const Layout& x) {
    const ops::Traversal walk = ops::Coalesce(x.shape, x.strides);
    if (walk.sizes.size() < 2 || walk.strides.end()[-2] != 0) return {1, 1, x.size()};
    const int64_t rows = walk.sizes.end()[-2];
    return {x.size() / rows / walk.sizes.back(), rows, walk.sizes.back()};
  }

  static bool Is(const ops::Instruction& instruction, ElementOp op) {
    return instruction.form == Form::kElement && instruction.element_op() == op;
  }

  ProgramBuilder& builder_;
  const Program& program_;
  const Id scale_id_;
  const Id zero_id_;
  const DType dtype_;
  const float scale_;
  const int zero_;
};

Ids RewriteQuantize(const Quantize& quantize, Ids inputs, ProgramBuilder& builder) {
  // In this range no multiple of the scale, nor its inverse, leaves float32's normal numbers.
  const double scale = builder.Uniform(inputs[1]).value_or(0);
  if (!(scale > 0x1p-100 && scale < 0x1p100) || !builder.Uniform(inputs[2]))
    return {AddInOrder(quantize, inputs, builder)};
  return {Rounding(builder, inputs[1], inputs[2]).Round(inputs[0], kMaxDepth)};
}

}  // namespace

void AddQuantizeLowerings(Lowerings& lowerings) {
  lowerings.Add<Quantize>({.rewrite = RewriteQuantize, .lower = LowerQuantize});
}

}  // namespace flatgrad::cpu
