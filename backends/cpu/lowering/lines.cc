// Scans, ranks and resampling along one axis.
#include "backends/cpu/kernels/lines.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/lines.h"

namespace flatgrad::cpu {
namespace {

using primitives::Lines;

Kernel LowerScan(const primitives::Scan& scan, const KernelSpec& spec) {
  const auto run = [scan, lines = Lines::Of(spec.inputs[0])](const KernelCall& call) {
    kernels::Scan(lines, scan.op, scan.reverse, call.inputs[0],
                  scan.op == kernels::ScanOp::kAffine ? call.inputs[1] : nullptr, call.outputs[0],
                  call.workers);
  };
  return {run, {.splits = spec.outputs[0].size() >= kMinSplitElements}};
}

Kernel LowerRank(const primitives::Rank& rank, const KernelSpec& spec) {
  const Lines lines = Lines::Of(spec.inputs[0]);
  const auto run = [rank, lines](const KernelCall& call) {
    kernels::Rank(lines, rank.count, rank.largest, call.inputs[0], call.output<int64_t>(0),
                  call.workers);
  };
  return {run,
          {.thread_scratch_bytes = kernels::RankScratchBytes(lines, rank.count),
           .splits = spec.inputs[0].size() >= kMinSplitElements / 4}};
}

Kernel LowerResample(const primitives::Resample& resample, const KernelSpec& spec) {
  const auto run = [resample, lines = Lines::Of(spec.inputs[0])](const KernelCall& call) {
    kernels::Resample(lines, resample.matrix, call.inputs[0], call.outputs[0], call.workers);
  };
  return {run, {.splits = spec.inputs[0].size() + spec.outputs[0].size() >= kMinSplitElements}};
}

}  // namespace

void AddLinesLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Scan>({.lower = LowerScan});
  lowerings.Add<primitives::Rank>({.lower = LowerRank});
  lowerings.Add<primitives::Resample>({.lower = LowerResample});
}

}  // namespace flatgrad::cpu
