// Scans along one axis.
#include "backends/cpu/kernels/scan.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/scan.h"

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

}  // namespace

void AddScanLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Scan>({.lower = LowerScan});
}

}  // namespace flatgrad::cpu
