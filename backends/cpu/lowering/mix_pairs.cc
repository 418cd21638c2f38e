// Rotary embeddings of float32, in one pass. The result lies in memory as x does.
#include "backends/cpu/kernels/mix_pairs.h"
#include "backends/cpu/kernels/row_parts.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/strides.h"

namespace flatgrad::cpu {
namespace {

using primitives::MixPairs;

Ids Rewrite(const MixPairs& mix, Ids inputs, ProgramBuilder& builder) {
  for (Id& input : inputs) {
    if (builder.LayoutOf(input).strides.back() != 1) input = builder.Dense(input);
  }
  Ints strides = builder.LayoutOf(inputs[0]).strides;
  strides.back() = 0;  // Which keeps that axis last.
  const Ints order = ops::MemoryOrder(strides);
  for (Id& input : inputs) input = builder.Transpose(input, order);
  return {builder.Transpose(builder.Add(mix, inputs)[0], InversePermutation(order))};
}

Kernel Lower(const MixPairs& mix, const KernelSpec& spec) {
  struct Axis {
    int64_t size;
    std::array<int64_t, 3> steps;
  };
  const Shape& shape = spec.inputs[0].shape;
  std::vector<Axis> axes;  // Of the rows, the innermost first.
  for (size_t axis = shape.size() - 1; axis-- > 0;) {
    const auto step = [&](int input) { return spec.inputs[input].strides[axis]; };
    if (shape[axis] > 1) axes.push_back({shape[axis], {step(0), step(1), step(2)}});
  }
  if (axes.empty()) axes.push_back({1, {}});
  const int64_t columns = shape.back();
  const int64_t rows = spec.inputs[0].size() / columns;
  const auto run = [=, loop = kernels::FindMixPairsLoop()](const KernelCall& call) {
    const int64_t grain = kernels::RowsPerThreadPart(rows, columns, call.workers.threads());
    call.workers.ForRanges(rows, grain, [&](int64_t begin, int64_t end, std::byte*) {
      for (int64_t row = begin, count = 0; row < end; row += count) {
        kernels::MixedRows from = {
            {call.input<float>(0), call.input<float>(1), call.input<float>(2)}, axes[0].steps};
        int64_t rest = row;
        for (const Axis& axis : axes) {
          for (int i = 0; i < 3; ++i) from.data[i] += rest % axis.size * axis.steps[i];
          rest /= axis.size;
        }
        count = std::min(end - row, axes[0].size - row % axes[0].size);
        loop(mix, from, call.output<float>(0) + row * columns, count, columns);
      }
    });
  };
  return {run, {.splits = rows > 1}};
}

}  // namespace

void AddMixPairsLowerings(Lowerings& lowerings) {
  lowerings.Add<MixPairs>({.takes = IsFloat32, .rewrite = Rewrite, .lower = Lower});
}

}  // namespace flatgrad::cpu
