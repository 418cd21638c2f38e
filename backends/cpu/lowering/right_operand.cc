#include "backends/cpu/lowering/right_operand.h"

#include "backends/cpu/kernels/gemm.h"
#include "graph/trimming.h"
#include "ops/primitives/indexed.h"
#include "ops/primitives/unblock.h"
#include "runtime/compile/dequantized.h"

namespace flatgrad::cpu {
namespace {

using kernels::Coding;
using primitives::Unblock;

// A matrix of this size is not laid out again for its transpose, unless that meets so few rows that
// to turn each block around would take longer than to multiply it.
constexpr int64_t kLeastSharedElements = int64_t{1} << 18;
constexpr int64_t kLeastSharingRows = 8;

// The smallest table that is taken for a language model's. A row that is read from a layout brings
// its strip into the cache, which is 16 times its size, and only beside such a model is that cheap.
constexpr int64_t kLeastTokens = 4096;
constexpr int64_t kLeastWidth = 256;

const kernels::GemmGeometry& GeometryOf(DType dtype) {
  if (dtype == kFloat32) return kernels::FindGemmBlocks<float>();
  return kernels::FindGemmBlocks<double>();
}

Attrs ParametersOf(const Coding& coding) {
  Attrs parameters = {{"coded", Ints{coding.rows, coding.columns}}, {"dtype", coding.dtype}};
  if (!coding.has_codes()) return parameters;
  parameters.Set("bits", coding.bits);
  parameters.Set("block", coding.block);
  parameters.Set("factors", coding.factors);
  if (coding.zero_point) parameters.Set("zero_point", static_cast<double>(*coding.zero_point));
  return parameters;
}

struct PackMatrix {
  const char* name() const { return "pack_matrix"; }
  ops::Types Infer(ops::TypeSpan inputs) const {
    const TensorType& b = inputs[0];
    return {{b.dtype, {GeometryOf(b.dtype).PackedElements(b.shape.end()[-2], b.shape.back())}}};
  }
  void Unpack(const Tensor& packed, Tensor& b) const {
    primitives::VisitFloat(b.dtype(), [&]<typename T>(T) {
      kernels::UnpackRight(packed.data<T>(), b.shape().end()[-2], b.shape().back(),
                           b.mutable_data<T>());
    });
  }
};

Kernel LowerPacking(const PackMatrix& /*packing*/, const KernelSpec& spec) {
  const auto run = [b = spec.inputs[0]](const KernelCall& call) {
    primitives::VisitFloat(b.dtype, [&]<typename T>(T) {
      kernels::PackRight<T>({call.input<T>(0), MatrixSteps(b)}, b.shape.end()[-2], b.shape.back(),
                            call.output<T>(0), call.workers);
    });
  };
  return {run, {.splits = true}};
}

// Of a matrix of floats, or of the operands of Unblock.
struct EncodeMatrix {
  Coding coding;
  // Whether the result holds all of the first operand. It follows from the rest, so it is no
  // parameter.
  bool whole;

  const char* name() const { return "encode_matrix"; }
  Attrs Parameters() const { return ParametersOf(coding); }
  ops::Types Infer(ops::TypeSpan /*inputs*/) const { return {{kUInt8, {coding.Bytes()}}}; }
  bool Unpacks() const { return whole; }
  void Unpack(const Tensor& coded, Tensor& operand) const {
    if (coding.has_codes()) {
      return kernels::RecoverCodes(coding, coded.data(), operand.mutable_data<uint8_t>());
    }
    kernels::RecoverFloats(coding, coded.data(), operand.dtype(), operand.mutable_data());
  }
};

Kernel LowerEncoding(const EncodeMatrix& encoding, const KernelSpec& spec) {
  const auto run = [coding = encoding.coding, in = spec.inputs](const KernelCall& call) {
    if (!coding.has_codes()) {
      return kernels::EncodeFloats(coding, in[0].dtype, call.inputs[0], MatrixSteps(in[0]),
                                   call.outputs[0], call.workers);
    }
    kernels::EncodeCodes(coding, {call.input<uint8_t>(0), MatrixSteps(in[0])},
                         {call.input<float>(1), MatrixSteps(in[1])},
                         {call.input<float>(2), MatrixSteps(in[2])}, call.outputs[0], call.workers);
  };
  return {run, {.splits = true}};
}

// A matrix of 16-bit floats that is laid out, and Take's indices -> those of its columns, as rows.
struct TakeColumns {
  Coding coding;

  const char* name() const { return "take_columns"; }
  Attrs Parameters() const { return ParametersOf(coding); }
  ops::Types Infer(ops::TypeSpan inputs) const {
    return {{coding.dtype, {1, 1, inputs[1].size(), coding.rows}}};
  }
};

Kernel LowerTakeColumns(const TakeColumns& take, const KernelSpec& spec) {
  constexpr int64_t kPartColumns = 16;  // Some microseconds.
  const int64_t count = spec.inputs[1].size();
  const auto run = [coding = take.coding, count](const KernelCall& call) {
    call.workers.ForRanges(count, kPartColumns, [&](int64_t begin, int64_t end, std::byte*) {
      for (int64_t at = begin; at < end; ++at) {
        const int64_t column = primitives::Resolve(call.input<int64_t>(1)[at], coding.columns);
        const uint16_t* from = call.input<uint16_t>(0) +
                               column / Coding::kStripColumns * coding.StripBytes() / 2 +
                               column % Coding::kStripColumns;
        uint16_t* to = call.output<uint16_t>(0) + at * coding.rows;
        for (int64_t row = 0; row < coding.rows; ++row) to[row] = from[row * Coding::kStripColumns];
      }
    });
  };
  return {run, {.splits = count > kPartColumns}};
}

// A dtype that holds all of a float32 value, as far as its source shows.
DType ExactDTypeOf(Id value, const ProgramBuilder& builder) {
  while (builder.program().FormOf(value) == Form::kCast &&
         builder.TypeOf(value).dtype == kFloat32) {
    value = builder.program().LineOf(value).instruction.inputs[0];
  }
  return builder.ExactDType(value);
}

// `inputs` are as for Unblock. The codes are laid out for the product that has a column for each of
// their lines, and its partner, which is `transposed`, reads them there too.
LaidOut LayOutCodes(Id& b, const Unblock& sizes, Ids inputs, bool transposed,
                    ProgramBuilder& builder) {
  const auto [bits, block, length, meets_bytes] = sizes;
  const Shape bytes = builder.TypeOf(inputs[0]).shape;
  Coding coding = {kUInt8, length, bytes[0], bits,
                   RoundUp(std::min(block, length), Coding::kRowUnit)};
  if (const auto zero = builder.Uniform(inputs[2])) coding.zero_point = static_cast<float>(*zero);
  const DType scales = ExactDTypeOf(inputs[1], builder);
  const DType zeros = ExactDTypeOf(inputs[2], builder);
  if (IsHalf(scales) && (coding.zero_point || SizeOf(zeros) == 1 || zeros == scales)) {
    coding.factors = scales;
  }
  inputs[0] = builder.Dense(inputs[0]);
  const TensorType type = builder.TypeOf(b);
  b = builder.Add(EncodeMatrix{coding, bytes[1] == DivideRoundingUp(length * bits, 8)}, inputs)[0];
  return {type, coding, transposed, meets_bytes};
}

// If `b` is the whole result of Unblock, or its transpose.
std::optional<LaidOut> LayOutBlocks(Id& b, ProgramBuilder& builder) {
  const ops::Instruction source = builder.program().LineOf(b).instruction;
  if (source.primitive == nullptr || source.primitive->kind() != typeid(Unblock)) return {};
  const auto& sizes = source.primitive->as<Unblock>();
  if (sizes.block < sizes.length && sizes.block % Coding::kRowUnit != 0) return {};
  const Layout view = builder.LayoutOf(b);
  const Ints shape(view.shape.end() - 2, view.shape.end());
  const Ints steps(view.strides.end() - 2, view.strides.end());
  const int64_t lines = builder.TypeOf(source.inputs[0]).shape[0];
  const bool transposed = shape == Ints{lines, sizes.length} && steps == Ints{sizes.length, 1};
  if (!transposed && (shape != Ints{sizes.length, lines} || steps != Ints{1, sizes.length}))
    return {};
  Ids inputs = source.inputs;
  // Its zero points were made dense, which hides that they may all be one number.
  const ops::Instruction& zeros = builder.program().LineOf(inputs[2]).instruction;
  if (zeros.form == Form::kCast && builder.Uniform(zeros.inputs[0])) {
    inputs[2] =
        runtime::Full(builder, builder.TypeOf(inputs[2]), *builder.Uniform(zeros.inputs[0]));
  }
  return LayOutCodes(b, sizes, inputs, transposed, builder);
}

// If `b` is dequantised from bytes, with a scale for each column, or for each row.
std::optional<LaidOut> LayOutBytes(Id& b, ProgramBuilder& builder) {
  const Shape shape(builder.TypeOf(b).shape.end() - 2, builder.TypeOf(b).shape.end());
  if (!builder.IsConstant(b)) return {};
  const auto parts = runtime::FindDequantized(builder, builder.Reshape(b, shape));
  if (!parts) return {};
  for (const size_t axis : {1, 0}) {
    const std::optional<Id> scale = runtime::Repeated(builder, parts->scale, axis);
    const std::optional<Id> zero = runtime::Repeated(builder, parts->zero, axis);
    if (!scale || !zero) continue;
    Id codes = builder.Transpose(parts->bytes, axis == 1 ? Ints{1, 0} : Ints{0, 1});
    Id zeros = builder.Reshape(*zero, {shape[axis], 1});
    for (Id* bytes : {&codes, &zeros}) {  // Codes have no sign.
      if (builder.TypeOf(*bytes).dtype == kUInt8) continue;
      const Id half = builder.Constant(Tensor::Scalar(kUInt8, 128));
      *bytes =
          builder.Element(ops::ElementOp::kAdd, {runtime::Cast(builder, *bytes, kUInt8), half});
    }
    const Ids inputs = {codes, builder.Reshape(*scale, {shape[axis], 1}),
                        runtime::Cast(builder, zeros, kFloat32)};
    return LayOutCodes(b, {8, shape[1 - axis], shape[1 - axis]}, inputs, axis == 0, builder);
  }
  return {};
}

// `source` holds the numbers of `b`, which are `exact` in the dtype or else get rounded to it.
std::optional<LaidOut> LayOutHalves(Id& b, Id source, DType dtype, bool exact, int64_t rows,
                                    ProgramBuilder& builder) {
  const TensorType type = builder.TypeOf(b);
  const Coding coding = {dtype, type.shape.end()[-2], type.shape.back()};
  if (!IsHalf(dtype) || !Keeps(dtype)) return {};
  if (std::min(coding.rows, coding.columns) < Coding::kStripColumns) return {};
  b = builder.Add(EncodeMatrix{coding, exact}, {source})[0];
  if (type.size() < kLeastSharedElements || rows < kLeastSharingRows || type.shape.size() != 2 ||
      builder.precision() != kFloat32) {
    return LaidOut{type, coding};
  }
  // A partner reads the transpose of what its product has laid out. Equal lines merge, so that one
  // is the older of these two, and nothing ever reads the other.
  const Coding across = {dtype, coding.columns, coding.rows};
  const Id other = builder.Add(EncodeMatrix{across, exact}, {builder.Transpose(source, {1, 0})})[0];
  if (b <= other) return LaidOut{type, coding};
  b = other;
  return LaidOut{type, across, /*transposed=*/true};
}

// If `b` looks into widened 16-bit floats.
std::optional<LaidOut> LayOutWidened(Id& b, int64_t rows, ProgramBuilder& builder) {
  if (builder.program().FormOf(b) != Form::kCast) return {};
  const Id halves = builder.program().LineOf(b).instruction.inputs[0];
  const std::optional<Id> source = runtime::ViewAlike(builder, b, halves);
  if (!source) return {};
  return LayOutHalves(b, *source, builder.TypeOf(halves).dtype, /*exact=*/true, rows, builder);
}

// For a language model's embedding whose numbers fit 16 bits. Its last layer often multiplies by
// the transpose, so the rows are read from that product's layout, and the table is held once.
std::optional<Id> TakeFromLayout(const primitives::Take& /*take*/, const Ids& inputs,
                                 ProgramBuilder& builder) {
  const Id table = inputs[0];
  const Id indices = inputs[1];
  const TensorType type = builder.TypeOf(table);
  const Shape rows(type.shape.end() - 2, type.shape.end());
  if (!builder.IsConstant(table) || ElementCount(rows) != type.size() || rows[0] < kLeastTokens ||
      rows[1] < kLeastWidth || builder.TypeOf(indices).shape[3] > 1) {
    return {};
  }
  Id b = builder.Transpose(builder.Reshape(table, rows), {1, 0});
  std::optional<LaidOut> laid_out = LayOutWidened(b, /*rows=*/1, builder);
  if (!laid_out)
    laid_out = LayOutHalves(b, b, builder.ExactDType(b), /*exact=*/true, /*rows=*/1, builder);
  if (!laid_out) return {};
  const Id halves = builder.Add(TakeColumns{*laid_out->coding}, {b, builder.Dense(indices)})[0];
  return runtime::Cast(builder, halves, type.dtype);
}

}  // namespace

const char* LaidOut::name() const { return coding ? "coded_matmul" : "packed_matmul"; }

Attrs LaidOut::Parameters() const {
  Attrs parameters = coding ? ParametersOf(*coding) : Attrs();
  parameters.Set("b", type.shape);
  if (transposed) parameters.Set("transposed", true);
  if (meets_bytes) parameters.Set("meets_bytes", true);
  return parameters;
}

std::optional<LaidOut> LayOutNarrow(Id& b, int64_t rows, ProgramBuilder& builder) {
  if (builder.TypeOf(b).dtype != kFloat32) return {};
  if constexpr (Keeps("ops/primitives/unblock.h")) {
    for (const auto lay_out : {LayOutBlocks, LayOutBytes}) {
      if (std::optional<LaidOut> coded = lay_out(b, builder)) return coded;
    }
  }
  return LayOutWidened(b, rows, builder);
}

std::optional<LaidOut> LayOutConstant(Id& b, int64_t rows, ProgramBuilder& builder) {
  const TensorType type = builder.TypeOf(b);
  // Fewer columns than fill a vector go by dot products.
  if (!builder.IsConstant(b) || type.shape.back() < GeometryOf(type.dtype).lanes) return {};
  const DType exact = builder.ExactDType(b);
  const DType dtype = exact == kFloat32 ? builder.precision() : exact;
  if (std::optional<LaidOut> halves = LayOutHalves(b, b, dtype, dtype == exact, rows, builder))
    return halves;
  b = builder.Add(PackMatrix(), {b})[0];
  return LaidOut{type};
}

void AddRightOperandLowerings(Lowerings& lowerings) {
  lowerings.AddShortcut<primitives::Take>(TakeFromLayout);
  lowerings.Add<TakeColumns>({.lower = LowerTakeColumns});
  lowerings.Add<PackMatrix>({.lower = LowerPacking});
  if constexpr (Keeps("ops/primitives/unblock.h") || Keeps(kFloat16) || Keeps(kBFloat16))
    lowerings.Add<EncodeMatrix>({.lower = LowerEncoding});
}

}  // namespace flatgrad::cpu
