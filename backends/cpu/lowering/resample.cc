// Resampling along one axis, by a table of its weights unless that would outweigh the data.
#include "backends/cpu/kernels/resample.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/resample.h"

namespace flatgrad::cpu {
namespace {

using primitives::Lines;
using primitives::Resample;

// A table takes 40 bytes or more for each position, and working its weights out about 15 ns.
constexpr int64_t kShortAxis = int64_t{1} << 18;
constexpr int64_t kManyLines = 32;
constexpr int64_t kPartPositions = 512;

kernels::SparseMatrix TableOf(const Resample& resample) {
  kernels::SparseMatrix matrix;
  for (int64_t index = 0; index < resample.axis.to; ++index) {
    ForEachSource(resample.how, resample.axis, index, [&](int64_t source, double weight) {
      matrix.columns.push_back(source);
      matrix.weights.push_back(weight);
    });
    matrix.starts.push_back(std::ssize(matrix.columns));
  }
  if (resample.transposed) return Transposed(matrix, resample.axis.from);
  return matrix;
}

Kernel LowerResample(const Resample& resample, const KernelSpec& spec) {
  const Lines lines = Lines::Of(spec.inputs[0]);
  const int64_t to = resample.axis.to;
  if (std::max(resample.axis.from, to) > kShortAxis && lines.outer * lines.inner < kManyLines) {
    return InRanges(resample, spec, to, resample.transposed ? to : kPartPositions,
                    !resample.transposed);
  }
  const auto run = [lines, table = std::make_shared<const kernels::SparseMatrix>(
                               TableOf(resample))](const KernelCall& call) {
    kernels::Resample(lines, *table, call.inputs[0], call.outputs[0], call.workers);
  };
  return {run, {.splits = spec.inputs[0].size() + spec.outputs[0].size() >= kMinSplitElements}};
}

}  // namespace

void AddResampleLowerings(Lowerings& lowerings) {
  lowerings.Add<Resample>({.lower = LowerResample});
}

}  // namespace flatgrad::cpu
