// Sorting and searching.
#include "backends/cpu/kernels/order.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/order.h"

namespace flatgrad::cpu {
namespace {

using primitives::Lines;

Kernel LowerFindExtreme(const primitives::FindExtreme& find, const KernelSpec& spec) {
  const auto run = [find, lines = Lines::Of(spec.inputs[0])](const KernelCall& call) {
    kernels::FindExtreme(lines, find.largest, find.last, call.inputs[0], call.output<int64_t>(0),
                         call.workers);
  };
  return {run, {.splits = spec.outputs[0].size() > 1}};
}

Kernel LowerRank(const primitives::Rank& rank, const KernelSpec& spec) {
  const Lines lines = Lines::Of(spec.inputs[0]);
  const auto run = [rank, lines](const KernelCall& call) {
    kernels::Rank(lines, rank.count, rank.largest, call.inputs[0], call.output<int64_t>(0),
                  call.workers);
  };
  return {run,
          {.thread_scratch_bytes = kernels::RankScratchBytes(lines, rank.count),
           .splits = lines.outer * lines.inner > 1}};
}

Kernel LowerBisect(const primitives::Bisect& /*bisect*/, const KernelSpec& spec) {
  const Layout& sorted = spec.inputs[0];
  const auto run = [rows = Lines{sorted.dtype, sorted.shape[0], sorted.shape[1], 1},
                    count = spec.inputs[1].shape[1]](const KernelCall& call) {
    kernels::Bisect(rows, call.inputs[0], call.inputs[1], count, call.output<int64_t>(0),
                    call.workers);
  };
  return {run, {.splits = true}};
}

}  // namespace

void AddOrderLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::FindExtreme>({.lower = LowerFindExtreme});
  lowerings.Add<primitives::Rank>({.lower = LowerRank});
  lowerings.Add<primitives::Bisect>({.lower = LowerBisect});
}

}  // namespace flatgrad::cpu
