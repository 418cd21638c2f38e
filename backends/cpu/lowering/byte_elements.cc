// The steps between layers of bytes, and the max pool and gather of floats that were made of bytes.
#include "backends/cpu/lowering/byte_elements.h"

#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/lowering/lowerings.h"
#include "graph/trimming.h"
#include "ops/primitives/indexed.h"
#include "ops/primitives/pooling.h"
#include "runtime/compile/dequantized.h"

namespace flatgrad::cpu {
namespace {

using kernels::FindByteElementLoops;
using primitives::Pooling;
using primitives::WindowAxis;

constexpr int64_t kPartBytes = 16 << 10;  // Of an operand: a microsecond of work, or less.

Kernel LowerLookUp(const LookUpBytes& /*look_up*/, const KernelSpec& spec) {
  const int64_t count = spec.outputs[0].size();
  const auto run = [count, loop = FindByteElementLoops().look_up](const KernelCall& call) {
    call.workers.ForRanges(count, kPartBytes, [&](int64_t begin, int64_t end, std::byte*) {
      loop(call.input<uint8_t>(0) + begin, call.input<uint8_t>(1), call.output<uint8_t>(0) + begin,
           {1, end - begin});
    });
  };
  return {run, {.splits = count > kPartBytes}};
}

Kernel LowerCombine(const CombineBytes& combine, const KernelSpec& spec) {
  const int64_t count = spec.inputs[1].shape.front();
  const int64_t columns = spec.inputs[1].shape.back();
  const int64_t rows = spec.outputs[0].size() / count / columns;
  // A part is some whole rows, or a piece of one.
  const int64_t width = kernels::EvenLength(columns, kPartBytes, kAlignmentBytes);
  const int64_t height = kernels::EvenLength(rows, width < columns ? 1 : kPartBytes / columns);
  const int64_t across = DivideRoundingUp(columns, width);
  const int64_t down = DivideRoundingUp(rows, height);
  const auto run = [=, loop = FindByteElementLoops().combine](const KernelCall& call) {
    call.workers.For(count * down * across, [&](int64_t part, std::byte*) {
      const int64_t matrix = part / across / down;
      const kernels::Interval tall = kernels::Piece(rows, height, part / across % down);
      const kernels::Interval wide = kernels::Piece(columns, width, part % across);
      const int64_t first = (matrix * rows + tall.begin) * columns + wide.begin;
      loop(combine.pair, call.input<uint8_t>(0) + first,
           call.input<uint8_t>(1) + matrix * columns + wide.begin, 0,
           call.output<uint8_t>(0) + first, {tall.size(), wide.size(), columns});
    });
  };
  return {run, {.splits = spec.outputs[0].size() > kPartBytes}};
}

struct WindowMaxOfBytes {
  Pooling plain;

  const char* name() const { return "byte_window_max"; }
  Attrs Parameters() const { return plain.Parameters(); }
  ops::Types Infer(ops::TypeSpan inputs) const { return {plain.Infer(inputs)[0]}; }
  double Flops(ops::TypeSpan inputs) const { return plain.Flops(inputs); }
};

Kernel LowerWindowMax(const WindowMaxOfBytes& pool, const KernelSpec& spec) {
  const TensorType& type = spec.outputs[0];
  const int64_t channels = type.shape.back();
  const int64_t pixels = type.size() / channels;
  const int64_t grain =
      DivideRoundingUp(DivideRoundingUp(4 * kPartBytes, RoundUp(channels, kAlignmentBytes)),
                       pool.plain.window.taps());
  const auto run = [=, is_signed = type.dtype == kInt8,
                    loop = FindByteElementLoops().window_max](const KernelCall& call) {
    call.workers.ForRanges(pixels, grain, [&](int64_t begin, int64_t end, std::byte*) {
      loop(pool.plain.window, channels, is_signed, call.input<uint8_t>(0), call.output<uint8_t>(0),
           {begin, end});
    });
  };
  return {run, {.splits = pixels > grain}};
}

// The maximum of an empty window is -inf, which no byte stands for.
bool MayHaveEmptyWindow(const WindowAxis& axis) {
  return axis.TapsInside(0).size() <= 0 || axis.TapsInside(axis.output - 1).size() <= 0 ||
         axis.dilation > axis.input;
}

std::optional<Id> PoolInBytes(const Pooling& pooling, const Ids& inputs, ProgramBuilder& builder) {
  if (pooling.step != Pooling::kMax) return std::nullopt;
  const std::optional<runtime::Dequantized> x = FindDequantized(builder, inputs[0]);
  if (!x || !(builder.Uniform(x->scale) > 0.0)) return std::nullopt;
  const std::optional<Id> zero = Repeated(builder, x->zero);
  if (!zero || std::ranges::any_of(pooling.window.axes, MayHaveEmptyWindow)) return std::nullopt;
  const Id maxima = builder.Add(WindowMaxOfBytes{pooling}, {builder.Dense(x->bytes)})[0];
  return runtime::Dequantize(builder, {maxima, *zero, *Repeated(builder, x->scale)});
}

// Only what is read is dequantised, so a table of bytes stays one. It may have a scale for each
// row.
std::optional<Id> TakeInBytes(const primitives::Take& take, const Ids& inputs,
                              ProgramBuilder& builder) {
  std::optional<runtime::Dequantized> table = FindDequantized(builder, inputs[0]);
  if (!table || builder.TypeOf(inputs[1]).shape.back() > 1) return std::nullopt;
  const Id indices = builder.Dense(inputs[1]);
  for (Id* factor : {&table->zero, &table->scale}) {
    if (const std::optional<Id> number = Repeated(builder, *factor)) {
      *factor = *number;
    } else if (builder.LayoutOf(*factor).strides.back() == 0) {
      *factor = builder.Add(take, {builder.Dense(builder.Slice(*factor, 3, 0, 1)), indices})[0];
    } else {
      return std::nullopt;
    }
  }
  table->bytes = builder.Add(take, {builder.Dense(table->bytes), indices})[0];
  return runtime::Dequantize(builder, *table);
}

}  // namespace

void AddByteElementsLowerings(Lowerings& lowerings) {
  if constexpr (!Keeps("ops/primitives/byte_layers.h")) return;
  lowerings.Add<LookUpBytes>({.lower = LowerLookUp});
  lowerings.Add<CombineBytes>({.lower = LowerCombine});
  lowerings.Add<WindowMaxOfBytes>({.lower = LowerWindowMax});
  lowerings.AddShortcut(PoolInBytes);
  lowerings.AddShortcut(TakeInBytes);
}

}  // namespace flatgrad::cpu
